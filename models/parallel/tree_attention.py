"""Attention over a pack's trees, in memory that is linear in its rows.

A kernel wants each sequence's keys in one piece, so a segment gets a copy of its ancestors'. Those copies
are made for a few segments at a time, and made again in the backward pass.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from models.kernels.choice import attention_kernel
from models.kernels.varlen import Inputs, Kernel, Lengths
from models.parallel.lookahead import Lookahead, lookahead
from models.parallel.segments import Segments

KEYS_PER_ROW = 2  # one call of the kernel gets at most so many keys for each row of the pack


def attend_to_ancestors(
    inputs: Inputs, segments: Segments, scale: float | None, window: int | None
) -> Tensor:
    """(rows, heads, the values' width)"""
    query, key, value = inputs
    width, value_width = key.shape[2], value.shape[2]
    kind = attention_kernel(query.is_cuda, query.dtype, width, value_width, window)
    kernel = kind(scale or width**-0.5, window)
    padded, padded_value = kernel.widths(width, value_width)
    inputs = _widened(query, padded), _widened(key, padded), _widened(value, padded_value)
    calls, ahead = segments.planned(_calls, window, query.device), segments.planned(lookahead, query.device)
    output = _TreeAttention.apply(*inputs, kernel, calls, ahead)
    return output if padded_value == value_width else output[:, :, :value_width]


def _widened(heads: Tensor, width: int) -> Tensor:
    """Zeros change no score."""
    return F.pad(heads, (0, width - heads.shape[2])) if width > heads.shape[2] else heads.contiguous()


class _Call(NamedTuple):
    """Consecutive segments that the kernel takes at once."""

    rows: slice
    queries: Lengths
    keys: Lengths
    # Its keys are copies of spans of the pack's rows: how far each lies from its copy, and its length.
    spans: Tensor | None  # none if no segment of the pack has ancestors

    def key_rows(self) -> Tensor | None:
        if self.spans is None:
            return None
        (shifts, lengths), count = self.spans, sum(self.keys.each)
        places = torch.arange(count, device=shifts.device)
        return places + shifts.repeat_interleave(lengths, output_size=count)

    def arguments(self, inputs: Inputs, key_rows: Tensor | None) -> tuple[Inputs, Lengths, Lengths]:
        """Those that both passes of a kernel take."""
        query, key, value = inputs
        if key_rows is not None:
            key, value = key.index_select(0, key_rows), value.index_select(0, key_rows)
        return (query[self.rows], key, value), self.queries, self.keys


def _calls(segments: Segments, window: int | None, device: torch.device) -> list[_Call]:
    if max(segments.parents) < 0:
        lengths = Lengths.of(segments.lengths, device)
        return [_Call(slice(None), lengths, lengths, None)]

    def call(paths: list[list[range]]) -> _Call:
        starts, lengths = torch.tensor([(span.start, len(span)) for path in paths for span in path]).T
        spans = torch.stack([starts - (lengths.cumsum(0) - lengths), lengths])
        return _Call(
            slice(paths[0][-1].start, paths[-1][-1].stop),
            Lengths.of([len(path[-1]) for path in paths], device),
            Lengths.of([sum(map(len, path)) for path in paths], device),
            spans.to(device, non_blocking=True),
        )

    groups: list[list[list[range]]] = []
    room = 0
    for segment in range(len(segments.lengths)):
        path = segments.path(segment, window - 1 if window else segments.rows)
        if (keys := sum(map(len, path))) > room:
            groups.append([])
            room = KEYS_PER_ROW * segments.rows
        groups[-1].append(path)
        room -= keys
    return list(map(call, groups))


class _TreeAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        kernel: Kernel,
        calls: list[_Call],
        ahead: Lookahead | None,
    ) -> Any:
        results = [kernel.forward(*call.arguments((query, key, value), call.key_rows())) for call in calls]
        outputs, lses = zip(*results, strict=True)
        output = _joined(outputs)
        if ahead:
            ahead.join(kernel, (query, key, value), output, lse := torch.cat(lses, 1))
            lses = tuple(lse[:, call.rows].contiguous() for call in calls)
        ctx.save_for_backward(query, key, value, output, *lses)
        ctx.kernel, ctx.calls, ctx.ahead = kernel, calls, ahead
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        query, key, value, output, *lses = ctx.saved_tensors
        inputs, grad = (query, key, value), grad.contiguous()
        grads = _causal_gradients(ctx.kernel, ctx.calls, inputs, output, lses, grad)
        if ctx.ahead:
            ctx.ahead.add_gradients(ctx.kernel, inputs, output, torch.cat(lses, 1), grad, grads)
        return *grads, None, None, None


def _causal_gradients(
    kernel: Kernel, calls: list[_Call], inputs: Inputs, output: Tensor, lses: list[Tensor], grad: Tensor
) -> Inputs:
    def gradients(call: _Call, lse: Tensor, key_rows: Tensor | None) -> Inputs:
        return kernel.backward(*call.arguments(inputs, key_rows), output[call.rows], lse, grad[call.rows])

    if calls[0].spans is None:
        return gradients(calls[0], lses[0], None)
    query_grads = []
    key_sum, value_sum = (torch.zeros_like(each, dtype=torch.float32) for each in inputs[1:])
    for call, lse in zip(calls, lses, strict=True):
        key_rows = call.key_rows()
        assert key_rows is not None  # all calls have spans, or the only one has none
        query_grad, key_grad, value_grad = gradients(call, lse, key_rows)
        query_grads.append(query_grad)
        key_sum.index_add_(0, key_rows, key_grad.float())
        value_sum.index_add_(0, key_rows, value_grad.float())
        del key_grad, value_grad  # before the next call's are made
    return _joined(query_grads), key_sum.to(grad.dtype), value_sum.to(grad.dtype)


def _joined(parts: Sequence[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(list(parts))
