"""What a family says about itself: the names of its weights, and its options. The defaults are Llama's."""

from dataclasses import dataclass
from math import isclose, log
from typing import TYPE_CHECKING, Any, Literal

from models.errors import UserError
from models.files.weights import ROUTER_BIAS

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

# Static scalings. Frequencies that change with the length would differ between sampler and trainer.
ROPE_TYPES = ("default", "linear", "llama3", "yarn")
# Of transformers 5.17 and vLLM 0.26, only one reads each of these.
_ONE_SIDED_YARN = (
    *("attention_factor", "mscale", "mscale_all_dim"),
    *("attn_factor", "extrapolation_factor", "apply_yarn_scaling"),
)
ACTIVATIONS = ("silu", "relu", "relu2", "gelu", "gelu_new", "gelu_fast", "gelu_pytorch_tanh")


@dataclass(frozen=True)
class Names:
    """Modules of the Hugging Face model. Those from `attention_norm` on lie within a layer."""

    embedding: str = "model.embed_tokens"
    positions: str | None = None  # a learned table
    layers: str = "model.layers"
    final_norm: str = "model.norm"
    head: str = "lm_head"
    attention_norm: str | None = "input_layernorm"
    qkv: tuple[str, ...] = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")  # or one, fused
    qk_norms: tuple[str, ...] = ()
    attention_out: str = "self_attn.o_proj"
    attention_out_norm: str | None = None  # on the block's output, before the residual is added
    mlp_norm: str | None = "post_attention_layernorm"
    mlp_in: tuple[str, ...] = ("mlp.gate_proj", "mlp.up_proj")  # or one, without a gate
    mlp_out: str = "mlp.down_proj"
    mlp_out_norm: str | None = None
    layer_scale: str | None = None  # a stored constant, by which the layer's output is multiplied


@dataclass(frozen=True)
class Experts:
    """A mixture of experts, which takes the place of the feed-forward block in `layers`."""

    count: int
    chosen: int  # for each token
    width: int
    layers: tuple[int, ...]
    normalised: bool  # a token's weights add up to 1
    block: str = "mlp"  # holds `experts.N` and all that is named below; empty if the layer itself does
    router: str = "gate"
    router_bias: str = f"gate.{ROUTER_BIAS}"  # only with `groups`
    router_gain: str | None = None  # of a norm that only the router's input takes
    scales: str | None = None  # a trained factor for each expert
    projections: tuple[str, ...] = ("gate_proj", "up_proj", "down_proj")  # or two, without a gate
    latent_width: int | None = None  # the experts work at this width, between `latent_projections`
    latent_projections: tuple[str, str] = ("fc1_latent_proj", "fc2_latent_proj")
    shared: str | None = None  # an expert that every token takes
    shared_projections: tuple[str, ...] = ("gate_proj", "up_proj", "down_proj")
    shared_width: int = 0
    shared_gate: str | None = None
    # If the feed-forward block stays, at `shared_width`: the norms before and after it, and the experts' two.
    beside_mlp: tuple[str, ...] = ()
    fused_in_files: bool = False  # transformers reads them only as one tensor for all
    # With `groups`, scores are sigmoids, and a stored bias steers the choice from the best groups of experts.
    groups: int = 0
    chosen_groups: int = 0
    multiplier: float = 1.0

    def within(self, layer: str) -> str:
        """The block's whole name, from its layer's."""
        return f"{layer}.{self.block}" if self.block else layer


@dataclass(frozen=True)
class Sparse:
    """Latent attention in which an indexer selects the keys that each token sees."""

    selected: int
    heads: int  # this and the next are the indexer's
    width: int
    layers: tuple[int, ...]  # those with an indexer. Any other takes the selection of the layer before it
    rotates_pairs: bool  # its RoPE turns neighbours, and not the two halves


@dataclass(frozen=True)
class Latent:
    """The widths of multi-head latent attention."""

    queries: int | None  # without it, queries are not compressed
    keys: int  # and values
    rotated: int  # this and the next make a head of a query or key
    unrotated: int
    value: int


@dataclass(frozen=True)
class Recurrence:
    """Layers that keep a state in place of keys and values. Each key head serves several value heads."""

    rule: Literal["delta_rule", "kda", "mamba2"]
    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    kernel: int  # of the convolution over tokens
    by_key_head: bool = False  # fused projections hold all of one key head's, then those of the next
    bias: bool = False  # of the projections
    filter_bias: bool = False


@dataclass(frozen=True)
class Mrope:
    """Which rotary frequencies follow an image token's time, which its row and which its column."""

    section: tuple[int, ...]  # how many follow each
    interleaved: bool  # they take turns, and the rest follow the time; otherwise they lie in three runs

    def axes(self, frequencies: int) -> list[int]:
        if self.interleaved:
            return [at % 3 if at < 3 * self.section[at % 3] else 0 for at in range(frequencies)]
        return [axis for axis, count in enumerate(self.section) for _ in range(count)]


@dataclass(frozen=True)
class Blueprint:
    norm_eps: float
    names: Names = Names()
    norm: Literal["rms", "rms_plus_one", "layer", "layer_plus_one"] = "rms"
    activation: str = "silu"
    qkv_bias: bool = False
    attention_out_bias: bool = False
    mlp_bias: bool = False
    qkv_by_head: bool = False  # a fused weight holds Q, K and V of one head, then those of the next
    transposed: bool = False  # weights are stored as (inputs, outputs)
    rotary_share: float = 1.0  # of a head's width; 0 for no rotary positions
    mrope: Mrope | None = None  # for text alone it is plain RoPE
    unrotated_layers: tuple[int, ...] = ()
    layer_types: tuple[str, ...] = ()  # transformers' names, where layers differ
    single_blocks: bool = False  # a layer has attention alone, or is of the type `mlp` or `moe`
    window: int | None = None  # a token sees so many, itself included; with `layer_types`, in sliding layers
    qk_norms_span_heads: bool = False
    gated_attention: bool = False  # each query is followed by a gate for its head's output
    query_growth: tuple[float, int] | None = None  # (b, n): queries grow by 1 + b log(1 + position // n)
    value_norm: bool = False  # without a weight
    values_from_keys: bool = False  # in layers of full attention, one projection gives both
    kv_sources: tuple[int, ...] = ()  # for each layer, the one whose keys and values it attends to
    wide_layers: tuple[int, ...] = ()  # whose feed-forward block has twice the width
    layer_input_width: int = 0  # of an embedding that each layer gets for itself
    latent: Latent | None = None
    sparse: Sparse | None = None
    recurrence: Recurrence | None = None  # in the layers of the type `linear_attention`
    experts: Experts | None = None
    parallel_residual: bool = False
    attention_scale: float | None = None  # by default, one over the root of a head's width
    embedding_scale: float = 1.0  # a part of the lookup, unlike the next, which a soft prompt gets too
    embedding_multiplier: float = 1.0
    residual_multiplier: float = 1.0
    logits_divisor: float = 1.0
    logits_cap: float | None = None  # logits become cap * tanh(logits / cap)

    def layer_type(self, layer: int) -> str:
        if self.layer_types:
            return self.layer_types[layer]
        return "sliding_attention" if self.window else "full_attention"

    def has_attention(self, layer: int) -> bool:
        """Of any kind, linear attention too."""
        return not (self.single_blocks and self.has_mlp(layer))

    def has_mlp(self, layer: int) -> bool:
        """Or experts in its place."""
        return not self.single_blocks or self.layer_type(layer) in ("mlp", "moe")

    def kv_source(self, layer: int) -> int:
        return self.kv_sources[layer] if self.kv_sources else layer

    def selection_source(self, layer: int) -> int:
        """The layer whose indexer selects for this one."""
        return max(each for each in self.sparse.layers if each <= layer) if self.sparse else layer

    def projections(self, layer: int) -> int:
        """Whether a layer projects only queries (1), keys too (2), or values as well (3)."""
        if self.kv_source(layer) != layer:
            return 1
        return 2 if self.values_from_keys and self.layer_type(layer) == "full_attention" else 3

    def has_experts(self, layer: int) -> bool:
        return self.experts is not None and layer in self.experts.layers


def require(config: "PreTrainedConfig", key: str, *allowed: Any) -> Any:
    """The config's value, if the port and vLLM both compute it as transformers does."""
    value = getattr(config, key, None)
    if value not in allowed:
        raise UserError(_refusal(key, value, allowed))
    return value


def rotary_share(
    config: "PreTrainedConfig", partial: bool, types: tuple[str, ...] = ROPE_TYPES, mscale: bool = False
) -> float:
    """`mscale` says that the engine follows that pair of YaRN's keys in this family."""
    parameters = config.rope_parameters
    for rope in [each for each in parameters.values() if isinstance(each, dict)] or [parameters]:
        if rope["rope_type"] not in types:
            raise UserError(_refusal("rope_type", rope["rope_type"], types))
        if rope["rope_type"] == "yarn":
            _require_plain_yarn(rope, mscale)
        share = rope.get("partial_rotary_factor", 1.0)
        if share != 1 and not partial:
            raise UserError(_refusal("partial_rotary_factor", share, (1.0,)))
    return share


def mrope(config: "PreTrainedConfig", default: tuple[int, ...], interleaved: bool) -> Mrope:
    return Mrope(tuple(config.rope_parameters.get("mrope_section", default)), interleaved)


def _require_plain_yarn(rope: dict[str, Any], mscale: bool) -> None:
    if not rope.get("factor"):
        raise UserError("YaRN needs a factor; set model.config.rope_parameters.factor")
    keys = set(rope)
    if isclose(rope.get("attention_factor") or 0, 1 + 0.1 * log(rope["factor"])):  # the default, spelt out
        keys.remove("attention_factor")
    if mscale and rope.get("mscale") and rope.get("mscale_all_dim"):
        keys -= {"mscale", "mscale_all_dim"}
    for key in filter(keys.__contains__, _ONE_SIDED_YARN):
        raise UserError(f"YaRN's {key} is not supported, as vLLM and transformers would differ; remove it")


def _refusal(key: str, value: Any, allowed: tuple[Any, ...]) -> str:
    return f"{key} {value!r} is not supported; it can be {', '.join(map(str, allowed))}"
