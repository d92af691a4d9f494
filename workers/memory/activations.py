"""Estimates of what a pass holds besides the model's state, with compiled layers and FlashAttention."""

from dataclasses import dataclass
from functools import cache
from math import ceil
from typing import Self

from models.families import FAMILIES
from models.parallel.heads import CHUNK_LOGITS
from models.parallel.spans import split_heads
from models.sizes import Sizes, sizes_of
from workers.settings import ParallelSettings
from workers.spec import Role

_UNPORTED = 3  # transformers' own layers are not fused, and their batches are padded


@dataclass(frozen=True)
class Shape:
    """What the estimates need of a role, read once: a transformers config is slow to ask."""

    sizes: Sizes
    hidden: int
    layers: int
    vocabulary: int
    language: bool
    ported: bool
    gated: bool
    qk_norms: bool

    @classmethod
    def of(cls, role: Role) -> Self:
        config = role.config
        port = None if role.head == "classifier" else FAMILIES.get(config.model_type)
        names = port(config).names if port else None
        return cls(
            *(sizes_of(config), config.hidden_size, config.num_hidden_layers, config.vocab_size),
            language=role.head == "language",
            ported=names is not None,
            gated=names is None or len(names.mlp_in) == 2,
            qk_norms=bool(names and names.qk_norms),
        )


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
        saved = 4 * self._residual() + self._bytes(_inner_width(self.shape, self.layout.tp, self.layout.cp))
        return saved if self.shape.ported else _UNPORTED * saved

    def forward(self) -> int:
        return self.layer() + self._head(training=False)

    def training(self) -> int:
        """At the start of a backward pass, with as many micro-batches under way as the schedule has."""
        kept = self._residual() if self.layout.recompute else self.layer()
        # A layer's gradients are about as large as what it saved, which it may first have to compute again.
        working = self.layer() * (2 if self.layout.recompute else 1)
        return kept * self._layers_under_way() + max(working, self._head(training=True))

    def _residual(self) -> int:
        scattered = self.layout.sequence and self.shape.ported
        return self._bytes(self.shape.hidden / (self.layout.tp if scattered else 1))

    def _layers_under_way(self) -> int:
        pp, vpp, later = self.layout.pp, self.layout.vpp, self.layout.pp - self.pp_rank - 1
        chunks = 1 + (later if vpp == 1 else 2 * later + (vpp - 1) * pp)  # Megatron's warm-up, and one more
        return chunks * len(
            range(self.pp_rank, self.shape.layers, pp * vpp)
        )  # as many as its first chunk has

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
        logits = min(self._bytes(vocabulary), CHUNK_LOGITS["cuda"] * self.itemsize)
        if not training:
            return inputs + logits
        return inputs + 2 * logits

    def _bytes(self, width: float) -> int:
        """Of so many numbers for each of this rank's tokens."""
        return ceil(width * self.itemsize * self.micro_tokens / self.layout.cp)


@cache
def _inner_width(shape: Shape, tp: int, cp: int) -> int:
    """Of attention and the feed-forward block, on the fullest tensor-parallel rank."""
    sizes = shape.sizes
    shares = split_heads(sizes.heads, sizes.kv_heads, tp)
    queries, keys = (sizes.head_dim * max(map(len, each)) for each in zip(*shares, strict=True))
    inputs = (queries + 2 * keys) * (2 if shape.qk_norms else 1)  # before such norms, too
    output = queries * (2 if cp > 1 else 1)  # on both sides of an all-to-all
    return inputs + output + (3 if shape.gated else 2) * ceil(sizes.mlp_width / tp)
