"""Attention on a CPU: the two passes of SDPA's fused kernel, on a few padded batches."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from models.kernels.cohorts import Plan, plan_cohorts
from models.kernels.varlen import Inputs, Kernel, Lengths

_forward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
_backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward


class CpuAttention(Kernel):
    name = "SDPA"

    def widths(self, key: int, value: int) -> tuple[int, int]:
        return (max(key, value),) * 2

    def forward(self, inputs: Inputs, queries: Lengths, keys: Lengths) -> tuple[Tensor, Tensor]:
        plan = plan_cohorts(queries.each, keys.each, self.window, inputs[0].device)
        calls = zip(self._options(plan, inputs[0]), *_padded(plan, inputs), strict=True)
        outputs, lses = zip(*(_forward(*_by_head(*own), **options) for options, *own in calls), strict=True)
        return plan.queries.join(_by_head(*outputs)), plan.queries.join(_by_head(*lses)).T

    def backward(
        self, inputs: Inputs, queries: Lengths, keys: Lengths, output: Tensor, lse: Tensor, grad: Tensor
    ) -> Inputs:
        plan = plan_cohorts(queries.each, keys.each, self.window, grad.device)
        results = plan.queries.pad(output), plan.queries.pad(lse.T)
        padded = plan.queries.pad_with_zeros(grad), *_padded(plan, inputs), *results
        calls = zip(self._options(plan, grad), *padded, strict=True)
        grads = (_by_head(*_backward(*_by_head(*own), **options)) for options, *own in calls)
        query_grads, key_grads, value_grads = zip(*grads, strict=True)
        return plan.queries.join(query_grads), plan.keys.join(key_grads), plan.keys.join(value_grads)

    def _options(self, plan: Plan, like: Tensor) -> Iterator[dict[str, Any]]:
        for queries, keys, is_reversed in plan.cohorts:
            mask = self._mask_for_reversed_queries(queries, keys, like) if is_reversed else None
            yield {"dropout_p": 0.0, "is_causal": not is_reversed, "attn_mask": mask, "scale": self.scale}

    def _mask_for_reversed_queries(self, queries: int, keys: int, like: Tensor) -> Tensor:
        """With the last query first, an entry depends on row + column alone, so one vector holds them all."""
        distance = keys - 1 - torch.arange(queries + keys - 1)
        unseen = (distance < 0) | (distance >= (self.window or keys))
        return like.new_zeros(len(unseen)).masked_fill(unseen, -torch.inf).unfold(0, keys, 1)


def _padded(plan: Plan, inputs: Inputs) -> tuple[list[Tensor], ...]:
    query, key, value = inputs
    return plan.queries.pad(query), plan.keys.pad(key), plan.keys.pad(value)


def _by_head(*batches: Tensor) -> list[Tensor]:
    """Between (sequences, length, heads, ...) and the kernel's (sequences, heads, length, ...)."""
    return [batch.transpose(1, 2) for batch in batches]
