"""An all-to-all that other work can overlap, in the forward and in the backward pass."""

from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup


class Exchange:
    """Starts at once. Autograd runs in reverse, so work before `wait` also overlaps the way back."""

    def __init__(self, group: ProcessGroup, rows: Tensor, sent: list[int], received: list[int]) -> None:
        """`sent` and `received` count the rows for each rank, and from each."""
        self._there, self._back = _Transfer(group, sent, received), _Transfer(group, received, sent)
        self._arriving = _Start.apply(rows, self._there, self._back)

    def wait(self) -> Tensor:
        return _Wait.apply(self._arriving, self._there, self._back)


class _Transfer:
    """One direction. It holds no tensor once it has ended, since autograd keeps it for the whole pass."""

    def __init__(self, group: ProcessGroup, sent: list[int], received: list[int]) -> None:
        self._group, self._sent, self._received = group, sent, received
        self._under_way: list[tuple[Any, Tensor]] = []

    def start(self, rows: Tensor) -> Tensor:
        arriving = rows.new_empty(sum(self._received), *rows.shape[1:])
        work = torch.distributed.all_to_all_single(
            arriving, rows.contiguous(), self._received, self._sent, self._group, async_op=True
        )
        self._under_way.append((work, arriving))
        return arriving

    def wait(self) -> Tensor:
        work, arrived = self._under_way.pop()
        work.wait()
        return arrived


class _Start(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, there: _Transfer, back: _Transfer) -> Tensor:
        ctx.back = back
        return there.start(rows)

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor, None, None]:
        return ctx.back.wait(), None, None


class _Wait(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, arriving: Tensor, there: _Transfer, back: _Transfer) -> Tensor:
        ctx.back = back
        there.wait()
        return arriving.view_as(arriving)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        ctx.back.start(gradient)
        return gradient, None, None  # only to reach `_Start`, which returns what arrives
