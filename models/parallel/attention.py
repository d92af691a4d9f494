"""Causal attention over a pack, with shared prompts and Ulysses context parallelism."""

from collections.abc import Sequence
from typing import Any

import torch
from megatron.core import parallel_state, tensor_parallel
from torch import Tensor

from models.parallel.packing import Pack
from models.parallel.spans import split_heads
from models.parallel.sparse_attention import attend_to_selected
from models.parallel.tree_attention import attend_to_ancestors


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    pack: Pack,
    scale: float | None,
    window: int | None,
    selected: Tensor | None = None,
) -> Tensor:
    """Inputs and output are (tokens / cp, this tensor-parallel rank's heads, width).

    The values, and so the output, may have a width of their own. With a `window`, a token sees so many
    tokens, itself included. With `selected`, which has a row for every token of the pack, it sees those.
    """

    def attend_here(*inputs: Any) -> Tensor:
        if selected is not None:
            return attend_to_selected(inputs, pack.segments, scale, selected)
        return attend_to_ancestors(inputs, pack.segments, scale, window)

    group = parallel_state.get_context_parallel_group()
    if group.size() == 1:
        return attend_here(query, key, value)

    shares = split_heads(query.shape[1], key.shape[1], group.size())
    outgoing = [
        [query[:, q.start : q.stop], key[:, kv.start : kv.stop], value[:, kv.start : kv.stop]]
        for q, kv in shares
    ]
    shapes = [part.shape[1:] for part in outgoing[group.rank()]]
    incoming = to_all_tokens([torch.cat([part.flatten(1) for part in parts], 1) for parts in outgoing])
    parts = incoming.split([shape.numel() for shape in shapes], 1)
    query, key, value = (part.unflatten(1, shape) for part, shape in zip(parts, shapes, strict=True))
    output = attend_here(query, key, value)
    return to_all_heads(output, [len(q) for q, _ in shares])


def to_all_tokens(heads: Sequence[Tensor]) -> Tensor:
    """From (tokens / cp, a rank's heads, ...) for each rank of the group to (tokens, own heads, ...)."""
    group = parallel_state.get_context_parallel_group()
    sizes = [part.numel() for part in heads]
    flat = torch.cat([part.flatten() for part in heads])
    incoming = tensor_parallel.all_to_all(group, flat, [sizes[group.rank()]] * group.size(), sizes)
    return incoming.view(-1, *heads[group.rank()].shape[1:])


def to_all_heads(own: Tensor, heads: Sequence[int]) -> Tensor:
    """The way back, to (tokens / cp, all heads, width). `heads` is how many each rank has."""
    group = parallel_state.get_context_parallel_group()
    tokens, width = len(own) // group.size(), own.shape[2]
    sizes = [tokens * count * width for count in heads]
    incoming = tensor_parallel.all_to_all(group, own.flatten(), sizes, [sizes[group.rank()]] * group.size())
    return torch.cat([part.view(tokens, -1, width) for part in incoming.split(sizes)], 1)
