"""What the kernels of recurrent layers have in common. Each takes sequences that start from given states."""

from collections.abc import Callable
from functools import lru_cache
from importlib.metadata import distributions
from itertools import accumulate
from typing import NamedTuple

import torch
import torch.nn.functional as F
from packaging.version import Version
from torch import Tensor

from models.kernels.cohorts import plan_cohorts
from models.kernels.varlen import Lengths

CHUNK = 64  # tokens that a kernel takes at a time


class Steps(NamedTuple):
    """What a recurrence reads for each token. Each key head serves several value heads."""

    query: Tensor  # (rows, key heads, key width)
    key: Tensor
    value: Tensor  # (rows, value heads, value width)
    decay: Tensor  # (rows, value heads), or in KDA (rows, value heads, key width); as a logarithm
    strength: Tensor  # (rows, value heads)


type Rule = Callable[[Steps, Lengths, Tensor | None], tuple[Tensor, Tensor]]
"""Gives the outputs, and each sequence's last state, from which it can go on."""


def has_fla() -> bool:
    """Whether fla-core is installed, in at least the version that our calls were checked against."""
    return any(Version(each.version) >= Version("0.6.2") for each in distributions(name="fla-core"))


@lru_cache(maxsize=16)  # fla caches its list of chunks by this tensor's identity
def host_cu_seqlens(lengths: tuple[int, ...]) -> Tensor:
    return torch.tensor(list(accumulate(lengths, initial=0)), dtype=torch.int32)


def in_padded_batches(
    rule: Callable[[Steps, Tensor | None], tuple[Tensor, Tensor]],
    steps: Steps,
    lengths: Lengths,
    states: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """Apply a rule that takes (sequences, length, ...). The sequences must be sorted by length."""
    padding = plan_cohorts(lengths.each, lengths.each, None, steps.value.device).queries
    counts = [shape[0] for shape in padding.shapes]
    firsts = [None] * len(counts) if states is None else states.split(counts)
    batches = zip(firsts, *map(padding.pad_with_zeros, steps), strict=True)  # zeros leave a state as it is
    outputs, lasts = zip(*(rule(Steps(*batch), first) for first, *batch in batches), strict=True)
    return padding.join(outputs), torch.cat(lasts)


def as_chunks(batch: Tensor, size: int) -> Tensor:
    """From (sequences, length, heads, ...) to (chunks, sequences, heads, size, ...)."""
    padded = F.pad(batch, (0, 0) * (batch.ndim - 2) + (0, -batch.shape[1] % size))
    return padded.unflatten(1, (-1, size)).transpose(2, 3).transpose(0, 1)


def from_chunks(chunks: Tensor, like: Tensor) -> Tensor:
    return chunks.transpose(0, 1).transpose(2, 3).flatten(1, 2)[:, : like.shape[1]].to(like.dtype)
