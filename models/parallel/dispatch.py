"""Tokens on their way to the ranks that hold their experts, and back."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from megatron.core import parallel_state, tensor_parallel
from torch import Tensor

from models.parallel.spans import Span, split

type Compute = Callable[[Tensor, Tensor], Tensor]
"""Applies this rank's experts to rows that are sorted by expert, given where each expert's rows end."""


def own_experts(count: int) -> Span:
    group = parallel_state.get_expert_model_parallel_group()
    return split(count, group.size())[group.rank()]


def through_experts(tokens: Tensor, chosen: Tensor, count: int, compute: Compute) -> Tensor:
    """From `tokens` (tokens, hidden) and their experts (tokens, chosen) to (tokens, chosen, hidden)."""
    # Every expert gets one more row, whose output is dropped. So no kernel or message is ever empty,
    # and an expert that no token chose has a gradient of zero.
    experts = torch.cat([chosen.flatten(), torch.arange(count, device=chosen.device)])
    order = experts.argsort(stable=True)
    loads = experts.new_zeros(count).index_add_(0, experts, torch.ones_like(experts))
    # Unlike that of `index_select`, this gradient is summed in float32 and in a fixed order.
    rows = F.embedding((order // chosen.shape[1]).clamp(max=len(tokens) - 1), tokens)
    if parallel_state.get_expert_model_parallel_group().size() == 1:
        outputs = compute(rows, loads.cumsum(0, dtype=torch.int32))
    else:
        outputs = _on_their_ranks(rows, loads, compute)
    return outputs.index_select(0, order.argsort()[: chosen.numel()]).unflatten(0, chosen.shape)


def _on_their_ranks(rows: Tensor, loads: Tensor, compute: Compute) -> Tensor:
    group, own = parallel_state.get_expert_model_parallel_group(), own_experts(len(loads))
    all_loads = loads.new_empty(group.size() * len(loads))
    torch.distributed.all_gather_into_tensor(all_loads, loads, group)
    all_loads = all_loads.view(group.size(), -1)
    sent, received = _rows_by_rank(all_loads, len(rows))
    arrived = tensor_parallel.all_to_all(group, rows, received, sent)

    own_loads = all_loads[:, own.start : own.stop]  # rows arrive sorted by rank, and only then by expert
    experts = torch.repeat_interleave(own_loads.flatten(), output_size=len(arrived)) % len(own)
    order = experts.argsort(stable=True)
    outputs = compute(arrived.index_select(0, order), own_loads.sum(0).cumsum(0, dtype=torch.int32))
    return tensor_parallel.all_to_all(group, outputs.index_select(0, order.argsort()), sent, received)


def _rows_by_rank(all_loads: Tensor, rows: int) -> tuple[list[int], list[int]]:
    """How many of its `rows` this rank sends to each, and how many it gets. The host waits for this."""
    group, loads = parallel_state.get_expert_model_parallel_group(), all_loads.tolist()
    spans = [slice(each.start, each.stop) for each in split(len(loads[0]), group.size())]
    sent = [sum(loads[group.rank()][span]) for span in spans]
    assert sum(sent) == rows
    return sent, [sum(theirs[spans[group.rank()]]) for theirs in loads]
