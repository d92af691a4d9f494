"""What the attention kernels have in common."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple, Self

import torch
from torch import Tensor


class Lengths(NamedTuple):
    """Of sequences that lie end to end."""

    each: tuple[int, ...]
    cu_seqlens: Tensor

    @classmethod
    def of(cls, lengths: Sequence[int], device: torch.device) -> Self:
        cu_seqlens = torch.tensor([0, *lengths]).cumsum(0, dtype=torch.int32)
        return cls(tuple(lengths), cu_seqlens.to(device, non_blocking=True))


type Inputs = tuple[Tensor, Tensor, Tensor]  # queries, keys and values, each (rows, heads, width)


@dataclass(frozen=True)
class Kernel(ABC):
    """Causal grouped-query attention, outside autograd.

    A sequence may have more keys than queries. Its last query then belongs to its last key.
    """

    name: ClassVar[str]
    scale: float
    window: int | None  # a query sees so many keys, its own included

    def widths(self, key: int, value: int) -> tuple[int, int]:
        """To what heads of these widths must be padded."""
        return key, value

    @abstractmethod
    def forward(self, inputs: Inputs, queries: Lengths, keys: Lengths) -> tuple[Tensor, Tensor]:
        """The output, and the log-sum-exp of each query's scores as (heads, rows)."""

    @abstractmethod
    def backward(
        self, inputs: Inputs, queries: Lengths, keys: Lengths, output: Tensor, lse: Tensor, grad: Tensor
    ) -> Inputs:
        """The inputs' gradients, from the output's."""
