"""Stand-ins for the kernels that take no meta tensors. Each holds the memory that its source does."""

import sys
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import varlen

from models.kernels import recurrence
from models.kernels.recurrence import CHUNK
from models.parallel import sparse_attention


def install() -> None:
    sparse_attention.F = SimpleNamespace(scaled_dot_product_attention=_masked_attention)  # type: ignore[assignment]
    recurrence.has_fla = lambda: True
    sys.modules["fla.ops.gated_delta_rule"] = SimpleNamespace(chunk_gated_delta_rule=_delta_rule)
    sys.modules["fla.ops.kda"] = SimpleNamespace(chunk_kda=_kda)
    sys.modules["vllm.vllm_flash_attn.cute.interface"] = SimpleNamespace(
        _flash_attn_fwd=_flash_forward, _flash_attn_bwd=_flash_backward
    )


# The ledger counts FlashAttention 4's work as that of torch's operator.


def _flash_forward(query: Tensor, key: Tensor, value: Tensor, **options: Any) -> tuple[Tensor, Tensor]:
    output, lse, _ = varlen._varlen_attn(query, key, value, *_bounds(options))
    return output[:, :, : value.shape[2]].contiguous(), lse


def _flash_backward(*tensors: Tensor, **options: Any) -> tuple[Tensor, ...]:
    query, key, value, output, grad, lse = tensors
    summed = (query, key, value) if query.shape[1] > key.shape[1] else (query,)
    sums = [torch.zeros_like(each, dtype=torch.float32) for each in summed]
    grads = varlen._varlen_attn_backward(grad, query, key, value, output, lse, *_bounds(options), True, lse)
    del sums
    return grads


def _masked_attention(query: Tensor, key: Tensor, value: Tensor, seen: Tensor, scale: float) -> Tensor:
    """What SDPA chooses on a GPU. On the meta device it would keep all scores."""
    bias = torch.zeros_like(seen, dtype=query.dtype).expand(*query.shape[:2], -1, -1)
    efficient = torch.ops.aten._scaled_dot_product_efficient_attention
    return efficient(query, key, value, bias, query.requires_grad, scale=scale)[0]


def _bounds(options: dict[str, Any]) -> list[Any]:
    return [options[name] for name in ("cu_seqlens_q", "cu_seqlens_k", "max_seqlen_q", "max_seqlen_k")]


def _delta_rule(*steps: Tensor, **options: Any) -> Any:
    sequences, chunks = len(options["cu_seqlens"]) - 1, len(options["chunk_indices"])
    return _DeltaRule.apply((sequences, chunks), options["initial_state"], *steps)


class _DeltaRule(torch.autograd.Function):
    """fla-core 0.6's memory. Its time is not counted, but for writing these tensors."""

    @staticmethod
    def forward(
        ctx: Any, counts: tuple[int, int], first: Tensor | None, *steps: Tensor
    ) -> tuple[Tensor, Tensor]:
        query, key, value, *gates = steps
        _, rows, heads, width = value.shape
        state = heads, key.shape[3], width
        ctx.states = counts[1], *state
        kept = query.clone(), key.clone(), value.contiguous(), *(gate.clone() for gate in gates)
        ctx.save_for_backward(first, value.new_zeros(rows, heads, CHUNK), *kept)
        passing = value.new_zeros(ctx.states), value.new_zeros(3, *value.shape)
        results = torch.zeros_like(value), value.new_zeros(counts[0], *state, dtype=torch.float32)
        del passing
        return results

    @staticmethod
    def backward(ctx: Any, grad: Tensor, _: Tensor) -> Any:
        first, _, *steps = ctx.saved_tensors
        passing = grad.new_zeros(2, *ctx.states), grad.new_zeros(6, *grad.shape)
        grads = None, None if first is None else torch.zeros_like(first), *map(torch.zeros_like, steps)
        del passing
        return grads


def _kda(*steps: Tensor, **options: Any) -> Any:
    lengths = options["cu_seqlens_cpu"].diff().tolist()
    counts = len(lengths), sum(-(-length // CHUNK) for length in lengths)
    return _Kda.apply(counts, options["initial_state"], *steps)


class _Kda(_DeltaRule):
    """It also keeps the decays' running sum and a second matrix for each chunk."""

    @staticmethod
    def forward(
        ctx: Any, counts: tuple[int, int], first: Tensor | None, *steps: Tensor
    ) -> tuple[Tensor, Tensor]:
        results = _DeltaRule.forward(ctx, counts, first, *steps)
        _, matrix, *kept = ctx.to_save
        ctx.save_for_backward(first, matrix.repeat(1, 1, 2), *kept, steps[3])
        return results

    @staticmethod
    def backward(ctx: Any, grad: Tensor, _: Tensor) -> Any:
        first, _, *steps, decay = ctx.saved_tensors
        passing = grad.new_zeros(2, *ctx.states), grad.new_zeros(6, *grad.shape), decay.repeat(3, 1, 1, 1)
        grads = None, None if first is None else torch.zeros_like(first), *map(torch.zeros_like, steps)
        del passing
        return grads
