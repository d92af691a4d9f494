"""Log-probs and entropy from a vocabulary-parallel head, without ever holding a micro-batch's logits."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from megatron.core import parallel_state
from torch import Tensor

from models.parallel.accumulation import accumulate, accumulating
from models.parallel.compiled import fused

CHUNK_LOGITS = {"cuda": 2**29, "cpu": 2**24}  # that exist at once; enough for an efficient matmul
_CACHED_LOGITS = 2**19  # that a CPU's elementwise work takes at a time, so its temporaries stay in the cache


def logprobs_and_entropy(hidden: Tensor, weight: Tensor, targets: Tensor, temperature: float) -> Tensor:
    """(rows, 2) from `hidden` (rows, hidden) and this rank's `weight` (vocab / tp, hidden).

    `targets` count from this rank's first token. The gradient of `hidden` is this rank's part.
    """
    view = accumulating(weight)
    return torch.stack(
        _ChunkedHead.apply(hidden, weight if view is None else view, targets, 1 / temperature), 1
    )


class _ChunkedHead(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, targets: Tensor, scale: float) -> Any:
        ctx.main_grad = getattr(weight, "main_grad", None)
        hidden, weight = hidden.detach(), weight.detach()  # one compiled variant, whatever needs a gradient
        local = hidden.new_empty(len(hidden), 3, dtype=torch.float32)
        logits = _head(weight)
        for rows in _chunks(hidden, weight):
            local[rows] = torch.cat(
                [_statistics(part, own, scale) for part, own in _parts(logits(hidden[rows]), targets[rows])]
            )

        group = parallel_state.get_tensor_model_parallel_group()
        everyone = local
        if group.size() > 1:
            everyone = local.new_empty(group.size() * len(local), 3)
            torch.distributed.all_gather_into_tensor(everyone, local, group)
        log_masses, entropies, picked = everyone.view(group.size(), len(local), 3).unbind(2)
        normaliser = log_masses.logsumexp(0)
        log_shares = log_masses - normaliser
        entropy = (log_shares.exp() * (entropies - log_shares)).sum(0)

        ctx.save_for_backward(hidden, weight, targets, normaliser, entropy)
        ctx.scale = scale
        return picked.sum(0) - normaliser, entropy

    @staticmethod
    def backward(ctx: Any, logprob_grad: Tensor, entropy_grad: Tensor) -> Any:
        hidden, weight, targets, normaliser, entropy = (tensor.detach() for tensor in ctx.saved_tensors)
        per_row = torch.stack([normaliser, entropy, logprob_grad, entropy_grad], 1)
        hidden_grad = torch.empty_like(hidden)
        weight_grad = ctx.main_grad
        if weight_grad is None and ctx.needs_input_grad[1]:
            weight_grad = torch.zeros_like(weight, dtype=torch.float32)
        logits, options = _head(weight), (ctx.scale, weight.dtype)
        for rows in _chunks(hidden, weight):
            logits_grad = _to_gradient(logits(hidden[rows]), targets[rows], per_row[rows], *options)
            hidden_grad[rows] = logits_grad @ weight
            if weight_grad is not None:
                accumulate(hidden[rows], logits_grad, weight_grad)
            del logits_grad  # before the next chunk's logits are made
        return hidden_grad, weight_grad if ctx.main_grad is None else None, None, None


def _head(weight: Tensor) -> Callable[[Tensor], Tensor]:
    """From hidden states to float32 logits. In bfloat16 those would be off by up to 0.06."""
    if weight.is_cuda and weight.dtype != torch.float32:
        return lambda hidden: torch.mm(hidden, weight.T, out_dtype=torch.float32)
    widened = weight.float()  # torch 2.11 has no such kernel for a CPU
    return lambda hidden: hidden.float() @ widened.T


def _chunks(hidden: Tensor, weight: Tensor) -> Iterator[slice]:
    """Even chunks: a last one of a single row would be compiled anew."""
    rows = len(hidden)
    count = -(-rows // max(1, CHUNK_LOGITS[hidden.device.type] // len(weight)))
    return (slice(rows * index // count, rows * (index + 1) // count) for index in range(count))


def _parts(logits: Tensor, *per_row: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """All rows at once for a GPU's fused kernels, and a few at a time on a CPU."""
    count = len(logits) if logits.is_cuda else max(1, _CACHED_LOGITS // logits.shape[1])
    return zip(*(each.split(count) for each in (logits, *per_row)), strict=True)


def _to_gradient(
    logits: Tensor, targets: Tensor, per_row: Tensor, scale: float, dtype: torch.dtype
) -> Tensor:
    """The logits' gradient in `dtype`, which on a CPU takes their place."""
    if logits.is_cuda:
        return _logits_gradient(logits, targets, per_row, scale, dtype)
    for part, own_targets, own_per_row in _parts(logits, targets, per_row):
        part.copy_(_logits_gradient(part, own_targets, own_per_row, scale, logits.dtype))
    return logits.to(dtype)


@fused
def _statistics(logits: Tensor, targets: Tensor, scale: float) -> Tensor:
    """Over this rank's vocabulary: the log of its mass, its entropy, and the target's logit or 0."""
    scaled = logits * scale
    log_mass = scaled.logsumexp(1)
    logprobs = scaled - log_mass[:, None]
    inside = targets.clamp(0, logits.shape[1] - 1)
    picked = torch.where(inside == targets, scaled.gather(1, inside[:, None])[:, 0], 0.0)
    return torch.stack([log_mass, -(logprobs.exp() * logprobs).sum(1), picked], 1)


@fused
def _logits_gradient(
    logits: Tensor, targets: Tensor, per_row: Tensor, scale: float, dtype: torch.dtype
) -> Tensor:
    normaliser, entropy, logprob_grad, entropy_grad = per_row[:, :, None].unbind(1)
    logprobs = logits * scale - normaliser
    is_target = torch.arange(logits.shape[1], device=logits.device) == targets[:, None]
    through_softmax = logprobs.exp() * (logprob_grad + entropy_grad * (logprobs + entropy))
    return ((torch.where(is_target, logprob_grad, 0.0) - through_softmax) * scale).to(dtype)
