"""Tokens on their way to their experts, and back. A token goes once to each rank that has experts for it."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core import parallel_state, tensor_parallel
from torch import Tensor

from models.parallel.exchange import Exchange
from models.parallel.spans import Span, split

type Compute = Callable[[Tensor, Tensor, Tensor], Tensor]
"""Applies this rank's experts. Takes rows sorted by expert, their weights, and where each expert's end."""


def own_experts(count: int) -> Span:
    group = parallel_state.get_expert_model_parallel_group()
    return split(count, group.size())[group.rank()]


def dispatch(
    tokens: Tensor, chosen: Tensor, weights: Tensor, count: int, compute: Compute
) -> Callable[[], Tensor]:
    """Start sending `tokens` (tokens, hidden) to their `chosen` (tokens, chosen) of `count` experts.

    The result waits for them, and returns each token's weighted sum of its experts' outputs. Whatever runs
    before it is called overlaps the transfer, in the forward and the backward pass.
    """
    group, own = parallel_state.get_expert_model_parallel_group(), own_experts(count)
    if group.size() == 1:
        return partial(_through_own_experts, tokens, chosen, weights, own, chosen.numel(), compute)

    ranks = _ranks_of(chosen, count, group.size())
    goes = ranks.new_zeros(group.size(), len(tokens), dtype=torch.uint8).scatter_(0, ranks.T, 1)
    goes[:, 0].fill_(1)  # so that no message is empty
    sent, received, choices = _message_sizes(goes, ranks)
    places = goes.flatten().argsort(descending=True, stable=True)[: sum(sent)]  # `nonzero`, without a wait
    copies = _Copies(places % len(tokens), len(tokens))
    routes = copies.make(torch.cat([chosen.to(weights.dtype), weights], 1))  # float32 holds the ids exactly
    their_chosen, their_weights = tensor_parallel.all_to_all(group, routes, received, sent).chunk(2, 1)
    exchange = Exchange(group, copies.make(tokens), sent, received)

    def finish() -> Tensor:
        sums = _through_own_experts(
            exchange.wait(), their_chosen.long(), their_weights, own, choices, compute
        )
        return copies.add_up(tensor_parallel.all_to_all(group, sums, sent, received))

    return finish


def _ranks_of(experts: Tensor, count: int, ranks: int) -> Tensor:
    """As `split` deals them out: the first ranks may have one more."""
    size, extra = divmod(count, ranks)
    return torch.maximum(experts // (size + 1), (experts - extra) // size)


def _message_sizes(goes: Tensor, ranks: Tensor) -> tuple[list[int], list[int], int]:
    """The tokens that this rank sends to each and gets from each, and how often its experts were chosen.

    The host waits for this. `goes` (ranks, tokens) says where tokens go, and `ranks` where their experts are.
    """
    group, ranks = parallel_state.get_expert_model_parallel_group(), ranks.flatten()
    own = torch.stack([goes.sum(1), ranks.new_zeros(len(goes)).index_add_(0, ranks, torch.ones_like(ranks))])
    gathered = own.new_empty(group.size() * own.numel())
    torch.distributed.all_gather_into_tensor(gathered, own.flatten(), group)
    tokens, choices = gathered.cpu().view(group.size(), 2, -1).unbind(1)  # from a rank, to a rank
    return (
        tokens[group.rank()].tolist(),
        tokens[:, group.rank()].tolist(),
        int(choices[:, group.rank()].sum()),
    )


def _through_own_experts(
    tokens: Tensor, chosen: Tensor, weights: Tensor, own: Span, choices: int, compute: Compute
) -> Tensor:
    """Each token's weighted sum over its experts on this rank. So many `choices` fall on those."""
    # Every expert gets one more row, with a weight of zero. So no kernel is ever empty, and an expert that
    # no token chose has a gradient of zero.
    every = torch.arange(len(own), device=chosen.device)
    experts = torch.cat([(chosen.flatten() - own.start) % own.whole, every])  # other ranks' sort last
    experts, order = (each[: choices + len(own)] for each in experts.sort(stable=True))
    copies = _Copies((order // chosen.shape[1]).clamp(max=len(tokens) - 1), len(tokens))
    ends = torch.searchsorted(experts, every, right=True, out_int32=True)
    weights = F.pad(weights.flatten(), (0, len(own))).index_select(0, order)
    return copies.add_up(compute(copies.make(tokens), weights, ends))


class _Copies:
    """Rows that are copies of tokens. Making them and adding them up are each other's gradient.

    Unlike `index_add_`, which is the gradient of `index_select`, the sum is in float32 and in a fixed order.
    """

    def __init__(self, sources: Tensor, tokens: int) -> None:
        """`sources` has each row's token."""
        self._sources = sources
        in_order, self._by_token = sources.sort(stable=True)
        self._starts = torch.searchsorted(in_order, torch.arange(tokens, device=sources.device))

    def make(self, tokens: Tensor) -> Tensor:
        return _LinearMap.apply(tokens, self._copy, self._sum)

    def add_up(self, rows: Tensor) -> Tensor:
        return _LinearMap.apply(rows, self._sum, self._copy)

    def _copy(self, tokens: Tensor) -> Tensor:
        return tokens.index_select(0, self._sources)

    def _sum(self, rows: Tensor) -> Tensor:
        return F.embedding_bag(self._by_token, rows.detach(), self._starts, mode="sum")


class _LinearMap(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, apply: Callable, transposed: Callable) -> Tensor:
        ctx.transposed = transposed
        return apply(inputs)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return ctx.transposed(gradient), None, None
