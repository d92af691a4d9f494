"""What a family says about itself: the names of its weights, and its options. The defaults are Llama's."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

from models.errors import UserError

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
    attention_norm: str = "input_layernorm"
    qkv: tuple[str, ...] = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")  # or one, fused
    qk_norms: tuple[str, ...] = ()
    attention_out: str = "self_attn.o_proj"
    mlp_norm: str = "post_attention_layernorm"
    mlp_in: tuple[str, ...] = ("mlp.gate_proj", "mlp.up_proj")  # or one, without a gate
    mlp_out: str = "mlp.down_proj"


@dataclass(frozen=True)
class Blueprint:
    norm_eps: float
    names: Names = Names()
    norm: Literal["rms", "layer", "layer_plus_one"] = "rms"
    activation: str = "silu"
    qkv_bias: bool = False
    attention_out_bias: bool = False
    mlp_bias: bool = False
    qkv_by_head: bool = False  # a fused weight holds Q, K and V of one head, then those of the next
    transposed: bool = False  # weights are stored as (inputs, outputs)
    rotary_share: float = 1.0  # of a head's width; 0 for no rotary positions
    window: int | None = None  # a token sees so many, itself included
    parallel_residual: bool = False
    attention_scale: float | None = None  # by default, one over the root of a head's width
    embedding_multiplier: float = 1.0
    residual_multiplier: float = 1.0
    logits_divisor: float = 1.0


def require(config: "PreTrainedConfig", key: str, *allowed: Any) -> Any:
    """The config's value, if the port and vLLM both compute it as transformers does."""
    value = getattr(config, key, None)
    if value not in allowed:
        raise UserError(_refusal(key, value, allowed))
    return value


def rotary_share(config: "PreTrainedConfig", partial: bool, types: tuple[str, ...] = ROPE_TYPES) -> float:
    rope = config.rope_parameters
    if rope["rope_type"] not in types:
        raise UserError(_refusal("rope_type", rope["rope_type"], types))
    if rope["rope_type"] == "yarn":
        for key in filter(rope.__contains__, _ONE_SIDED_YARN):
            raise UserError(
                f"YaRN's {key} is not supported, as vLLM and transformers would differ; remove it"
            )
        if not rope.get("factor"):
            raise UserError("YaRN needs a factor; set model.config.rope_parameters.factor")
    share = rope.get("partial_rotary_factor", 1.0)
    if share != 1 and not partial:
        raise UserError(_refusal("partial_rotary_factor", share, (1.0,)))
    return share


def _refusal(key: str, value: Any, allowed: tuple[Any, ...]) -> str:
    return f"{key} {value!r} is not supported; it can be {', '.join(map(str, allowed))}"
