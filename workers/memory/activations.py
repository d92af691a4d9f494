"""Estimates of what a pass holds besides the model's state, with compiled layers and FlashAttention."""

from dataclasses import dataclass
from functools import lru_cache
from math import ceil
from statistics import fmean
from typing import Self

from models.families import blueprint_of
from models.families.blueprint import Blueprint, Experts, Recurrence
from models.kernels import recurrence
from models.parallel.heads import CHUNK_LOGITS
from models.parallel.spans import split_heads
from models.sizes import Sizes, sizes_by_layer
from workers.settings import ParallelSettings
from workers.spec import Role

_UNPORTED = 3  # transformers' own layers are not fused, and their batches are padded
# Copies of a head that the kernels in plain torch keep, most of them in float32.
_IN_TORCH = {"delta_rule": 20, "kda": 16}


@dataclass(frozen=True, eq=False)
class Shape:
    """What the estimates need of a role, read once: a transformers config is slow to ask."""

    by_layer: list[Sizes]
    hidden: int
    layers: int
    vocabulary: int
    language: bool
    family: Blueprint | None
    ported: bool  # whether its layers are fused, which an engine's are even without a `family`

    @classmethod
    def of(cls, role: Role) -> Self:
        config = role.config
        family = None if role.head == "classifier" else blueprint_of(config)
        sizes = sizes_by_layer(config), config.hidden_size, config.num_hidden_layers, config.vocab_size
        return cls(*sizes, language=role.head == "language", family=family, ported=family is not None)

    @property
    def sizes(self) -> Sizes:
        return self.by_layer[0]

    @property
    def experts(self) -> Experts | None:
        return self.family.experts if self.family else None


@dataclass(frozen=True)
class Pass:
    """The bytes of one role's work on one rank."""

    shape: Shape
    layout: ParallelSettings
    pp_rank: int
    micro_tokens: int
    itemsize: int

    def layer(self) -> int:
        """What one layer saves for its backward pass: each norm's input and output, and what lies within."""
        inner = _inner_width(self.shape, self.layout.tp, self.layout.cp, self.itemsize)
        saved = _residuals(self.shape.family or Blueprint(0)) * self._residual() + self._bytes(inner)
        return saved if self.shape.ported else _UNPORTED * saved

    def forward(self) -> int:
        return max(self.layer(), self._head(training=False))

    def training(self, gradient: int) -> int:
        """At the start of a backward pass, with as many micro-batches under way as the schedule has.

        `gradient` is the largest weight's, which may exist whole before it is added to the buffer.
        """
        layout = self.layout
        layers = len(range(self.pp_rank, self.shape.layers, layout.pp * layout.vpp))  # of its first chunk
        recomputed = layout.recomputed(layers)
        kept = recomputed * self._residual() + (layers - recomputed) * self.layer()
        # A layer's gradients are about as large as what it saved, which it may first have to compute again.
        working = self.layer() * (2 if recomputed == layers else 1)
        return kept * self._chunks_under_way() + max(working + gradient, self._head(training=True))

    def _residual(self) -> int:
        scattered = self.layout.sequence and self.shape.ported
        return self._bytes(self.shape.hidden / (self.layout.tp if scattered else 1))

    def _chunks_under_way(self) -> int:
        pp, vpp, later = self.layout.pp, self.layout.vpp, self.layout.pp - self.pp_rank - 1
        return 1 + (later if vpp == 1 else 2 * later + (vpp - 1) * pp)  # Megatron's warm-up, and one more

    def _head(self, training: bool) -> int:
        shape = self.shape
        if self.pp_rank < self.layout.pp - 1:
            return 0
        inputs = self._bytes(4 * shape.hidden)
        if not shape.language:
            return inputs
        if not shape.ported:  # all logits, and several copies of them in float32
            return inputs + self.micro_tokens * shape.vocabulary * (24 if training else 14)
        vocabulary = ceil(shape.vocabulary / self.layout.tp)
        logits = min(self._bytes(vocabulary) // self.itemsize, CHUNK_LOGITS["cuda"])
        return inputs + logits * (4 + self.itemsize if training else 4)  # in float32, and their gradient

    def _bytes(self, width: float) -> int:
        """Of so many numbers for each of this rank's tokens."""
        return ceil(width * self.itemsize * self.micro_tokens / self.layout.cp)


def _residuals(family: Blueprint) -> int:
    """How many tensors as wide as the residual stream a layer saves."""
    names = family.names
    count = 2 if family.single_blocks else 4
    count += 2 * bool(names.attention_norm and names.attention_out_norm)  # norms on both sides of a block
    return count + 2 * bool(family.layer_input_width) + 3 * bool(family.experts and family.experts.beside_mlp)


@lru_cache(maxsize=1024)
def _inner_width(shape: Shape, tp: int, cp: int, itemsize: int) -> int:
    """Of attention and the feed-forward block, on the fullest tensor-parallel rank, in the mean layer."""
    sizes, family = shape.sizes, shape.family or Blueprint(0)
    linear = _linear_width(family.recurrence, itemsize) / tp if family.recurrence else 0
    dense = mixture = (1 + len(family.names.mlp_in)) * ceil(sizes.mlp_width / tp)
    if experts := family.experts:
        mixture = ceil(_experts_width(experts, shape.hidden) / tp)
    by_type = {"linear_attention": linear, "mlp": dense, "moe": mixture}
    mean = fmean(
        by_type.get(family.layer_type(layer), _attention_width(family, own, tp, cp, itemsize))
        + dense * (layer in family.wide_layers)
        for layer, own in enumerate(shape.by_layer)
    )
    return ceil(mean + 5 * family.layer_input_width / tp) + (0 if family.single_blocks else mixture)


def _attention_width(family: Blueprint, sizes: Sizes, tp: int, cp: int, itemsize: int) -> int:
    shares = split_heads(sizes.heads, sizes.kv_heads, tp)
    queries, keys = (sizes.head_dim * max(map(len, each)) for each in zip(*shares, strict=True))
    width = (queries + 2 * keys) * (2 if family.names.qk_norms else 1)  # before such norms, too
    width += queries * (2 if cp > 1 else 1)  # the output, on both sides of an all-to-all
    if family.latent:  # the latents before and after their norms, and the output without its padding
        width += 2 * (family.latent.keys + (family.latent.queries or 0)) + queries
    if family.sparse:  # the selection for all tokens, in int32
        width += family.sparse.selected * cp * 4 // itemsize
    if family.gated_attention:  # the gate, its sigmoid, and the output after it
        width += 3 * queries
    return width


def _experts_width(experts: Experts, hidden: int) -> int:
    """With even loads: each chosen expert's input and inner values, and the router's float32 copies."""
    inner, latent = len(experts.projections), experts.latent_width
    routed = experts.chosen * ((latent or hidden) + inner * experts.width) + 2 * (hidden + experts.count)
    return routed + (latent or 0) + inner * experts.shared_width


def _linear_width(sizes: Recurrence, itemsize: int) -> int:
    """Of a recurrent layer, over all ranks."""
    keys, values = sizes.key_heads * sizes.key_dim, sizes.value_heads * sizes.value_dim
    if sizes.rule == "mamba2":  # its scan keeps only its inputs
        return 6 * keys + 7 * values
    chunk = recurrence.CHUNK * sizes.value_heads  # a row of a chunk's matrix
    # The projections, the convolution's input, the norm and the gate; and what fla keeps.
    around, in_fla = {
        "delta_rule": (4 * keys + 7 * values, 2 * keys + values + chunk),
        "kda": (2 * keys + 6 * values, 6 * keys + values + 2 * chunk),
    }[sizes.rule]
    if itemsize < 4 and recurrence.has_fla():
        return around + in_fla
    return around + _IN_TORCH[sizes.rule] * sizes.value_heads * (sizes.key_dim + sizes.value_dim)
