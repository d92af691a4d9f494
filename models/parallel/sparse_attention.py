"""Attention over a pack's trees in which each token sees only some of its ancestors, as in DeepSeek-V3.2.

A selection names keys by their depth in the token's own path. Scores and masks exist for one block of
queries at a time, so memory is linear in the pack's rows.
"""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from models.kernels.varlen import Inputs
from models.parallel.segments import Segments

BLOCK = 1024  # queries that attend at once
SCORES = 2**26  # of an indexer's heads, that exist at once
# Without cuDNN's, which builds a new plan for every length.
_BACK_ENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]

type _Path = list[slice]  # the rows of a block's ancestors, and then its own


def longest_path(segments: Segments) -> int:
    """The most keys that any token could see."""
    paths = (segments.path(segment, segments.rows) for segment in range(len(segments.lengths)))
    return max(sum(map(len, path)) for path in paths)


def select(
    query: Tensor,  # (own rows, heads, width), which begin at the row `first`
    weights: Tensor,  # (own rows, heads)
    key: Tensor,  # (rows, width)
    first: int,
    segments: Segments,
    count: int,
) -> Tensor:
    """(own rows, count): the keys with the highest sum over the heads of `weight * relu(query . key)`.

    A token with fewer ancestors than that gets them all, and some depths beyond its own.
    """
    selected = torch.arange(count, dtype=torch.int32, device=key.device).repeat(len(query), 1)
    size = max(1, SCORES // (query.shape[1] * segments.planned(longest_path)))
    for rows, path in _blocks(segments, range(first, first + len(query)), size):
        if _length(path) <= count:
            continue
        own = slice(rows.start - first, rows.stop - first)
        by_head = _products(query[own].flatten(0, 1), _along(key, path)).relu_()
        scores = (weights[own, None].float() @ by_head.unflatten(0, query[own].shape[:2]))[:, 0]
        del by_head  # before the next block's are made
        later = torch.ones_like(scores, dtype=torch.bool).triu_(scores.shape[1] - len(scores) + 1)
        selected[own] = scores.masked_fill_(later, -torch.inf).topk(count, sorted=False).indices
    return selected


def _products(query: Tensor, key: Tensor) -> Tensor:
    """In float32, for which only a GPU needs no copies in that type."""
    if query.is_cuda and query.dtype != torch.float32:
        return torch.mm(query, key.T, out_dtype=torch.float32)
    return query.float() @ key.float().T


def attend_to_selected(inputs: Inputs, segments: Segments, scale: float | None, selected: Tensor) -> Tensor:
    """(rows, heads, the values' width). `selected` is the result of `select` for all rows."""
    return _SparseAttention.apply(*inputs, selected, segments, scale)


class _SparseAttention(torch.autograd.Function):
    """The backward pass computes each block again, and adds the gradients of shared keys in float32."""

    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, selected: Tensor, segments: Segments, scale: Any
    ) -> Tensor:
        ctx.save_for_backward(query, key, value, selected)
        ctx.blocks, ctx.scale = list(_blocks(segments, range(segments.rows), BLOCK)), scale
        output = value.new_empty(*query.shape[:2], value.shape[2])
        for rows, path in ctx.blocks:
            output[rows] = _attend(query[rows], _along(key, path), _along(value, path), selected[rows], scale)
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        query, key, value, selected = ctx.saved_tensors
        query_grad = torch.empty_like(query)
        sums = [torch.zeros_like(each, dtype=torch.float32) for each in (key, value)]
        for rows, path in ctx.blocks:
            parts = [
                x.detach().requires_grad_() for x in (query[rows], _along(key, path), _along(value, path))
            ]
            with torch.enable_grad():
                output = _attend(parts[0], parts[1], parts[2], selected[rows], ctx.scale)
            query_grad[rows], *grads = torch.autograd.grad(output, parts, grad[rows])
            for total, own in zip(sums, grads, strict=True):
                for span, part in zip(path, own.split([x.stop - x.start for x in path]), strict=True):
                    total[span] += part
        return query_grad, sums[0].to(key.dtype), sums[1].to(value.dtype), None, None, None


def _attend(query: Tensor, key: Tensor, value: Tensor, selected: Tensor, scale: float | None) -> Tensor:
    """The queries are those of the last keys."""
    seen = selected.new_zeros(len(query), len(key), dtype=torch.bool)
    seen.scatter_(1, selected.long().clamp_(max=len(key) - 1), True).tril_(len(key) - len(query))
    query, key, value = (each.transpose(0, 1)[None] for each in (query, key, value))
    with sdpa_kernel(_BACK_ENDS):
        return F.scaled_dot_product_attention(query, key, value, seen, scale=scale)[0].transpose(0, 1)


def _blocks(segments: Segments, rows: range, size: int) -> Iterator[tuple[slice, _Path]]:
    """These rows in blocks of up to `size`, each within one segment."""
    for segment in range(len(segments.lengths)):
        *above, own = (slice(span.start, span.stop) for span in segments.path(segment, segments.rows))
        end = min(own.stop, rows.stop)
        for start in range(max(own.start, rows.start), end, size):
            stop = min(start + size, end)
            yield slice(start, stop), [*above, slice(own.start, stop)]


def _length(path: _Path) -> int:
    return sum(span.stop - span.start for span in path)


def _along(rows: Tensor, path: _Path) -> Tensor:
    return rows[path[0]] if len(path) == 1 else torch.cat([rows[span] for span in path])
