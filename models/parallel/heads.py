"""Log-probs and entropy from a vocabulary-parallel head, without ever holding a micro-batch's logits."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core import parallel_state
from torch import Tensor

from models.parallel.accumulation import accumulate, accumulating
from models.parallel.compiled import fused

CHUNK_LOGITS = {"cuda": 2**29, "cpu": 2**24}  # that exist at once; enough for an efficient matmul
_CACHED_LOGITS = 2**19  # that a CPU's elementwise work takes at a time, so its temporaries stay in the cache


def logprobs_and_entropy(
    hidden: Tensor,  # (rows, hidden)
    weight: Tensor,  # (vocab / tp, hidden)
    ids: Tensor,  # (rows,) or (rows, n), counted from this rank's first token
    temperature: float,
    cap: float | None = None,
    top_k: int = 0,
    first_token: int = 0,
) -> Tensor:
    """For each row: the log-probs of its `ids`, the entropy, the `top_k` largest log-probs and their ids.

    An id outside the vocabulary gets -inf. The top k have no gradient, and their ids count from 0 if
    `first_token` is this rank's. `cap` soft-caps the logits. The gradient of `hidden` is this rank's part.
    """
    view = accumulating(weight)
    ids, options = ids[:, None] if ids.dim() == 1 else ids, (1 / temperature, cap, top_k, first_token)
    return torch.cat(_ChunkedHead.apply(hidden, weight if view is None else view, ids, *options), 1)


def from_logits(logits: Tensor, ids: Tensor, top_k: int) -> Tensor:
    """The same columns from whole logits (rows, vocabulary), for a model that has a head of its own."""
    distribution = torch.distributions.Categorical(logits=logits, validate_args=False)
    logprobs, inside = distribution.logits, ids.clamp(0, logits.shape[1] - 1)
    picked = logprobs.gather(1, inside).where(inside == ids, -torch.inf)
    top = _likeliest(logprobs.detach(), top_k, 1.0, None, 0)
    return torch.cat([picked, distribution.entropy()[:, None], *top], 1)


class _ChunkedHead(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        ids: Tensor,
        scale: float,
        cap: float | None,
        top_k: int,
        first_token: int,
    ) -> Any:
        ctx.main_grad = getattr(weight, "main_grad", None)
        hidden, weight = hidden.detach(), weight.detach()  # one compiled variant, whatever needs a gradient
        widths = [1, 1, ids.shape[1], top_k, top_k]
        local = hidden.new_empty(len(hidden), sum(widths), dtype=torch.float32)
        logits = _head(weight)

        def summary(part: Tensor, own: Tensor) -> Tensor:
            statistics = _statistics(part, own, scale, cap)
            if not top_k:
                return statistics
            return torch.cat([statistics, *_likeliest(part, top_k, scale, cap, first_token)], 1)

        for rows in _chunks(hidden, weight, ids):
            local[rows] = torch.cat([summary(*each) for each in _parts(logits(hidden[rows]), ids[rows])])

        group = parallel_state.get_tensor_model_parallel_group()
        everyone = local
        if group.size() > 1:
            everyone = local.new_empty(group.size() * len(local), local.shape[1])
            torch.distributed.all_gather_into_tensor(everyone, local, group)
        log_masses, entropies, picked, *tops = everyone.view(group.size(), *local.shape).split(widths, 2)
        normaliser = log_masses.logsumexp(0)
        log_shares = log_masses - normaliser
        entropy = (log_shares.exp() * (entropies - log_shares)).sum(0)
        top_logits, top_ids = (each.transpose(0, 1).flatten(1) for each in tops)
        top_logits, places = top_logits.topk(top_k)
        top = torch.cat([top_logits - normaliser, top_ids.gather(1, places)], 1)

        ctx.save_for_backward(hidden, weight, ids, normaliser, entropy)
        ctx.options = scale, cap, weight.dtype
        ctx.mark_non_differentiable(top)
        return picked.amax(0) - normaliser, entropy, top

    @staticmethod
    def backward(ctx: Any, logprobs_grad: Tensor, entropy_grad: Tensor, _: Tensor) -> Any:
        hidden, weight, ids, normaliser, entropy = (tensor.detach() for tensor in ctx.saved_tensors)
        per_row = torch.cat([normaliser, entropy, entropy_grad, logprobs_grad], 1)
        hidden_grad = torch.empty_like(hidden)
        weight_grad = ctx.main_grad
        if weight_grad is None and ctx.needs_input_grad[1]:
            weight_grad = torch.zeros_like(weight, dtype=torch.float32)
        logits = _head(weight)
        for rows in _chunks(hidden, weight, ids):
            logits_grad = _to_gradient(logits(hidden[rows]), ids[rows], per_row[rows], *ctx.options)
            hidden_grad[rows] = logits_grad @ weight
            if weight_grad is not None:
                accumulate(hidden[rows], logits_grad, weight_grad)
            del logits_grad  # before the next chunk's logits are made
        return hidden_grad, weight_grad if ctx.main_grad is None else None, *[None] * 5


def _head(weight: Tensor) -> Callable[[Tensor], Tensor]:
    """From hidden states to float32 logits. In bfloat16 those would be off by up to 0.06."""
    if weight.is_cuda and weight.dtype != torch.float32:
        return lambda hidden: torch.mm(hidden, weight.T, out_dtype=torch.float32)
    widened = weight.float()  # torch 2.11 has no such kernel for a CPU
    return lambda hidden: hidden.float() @ widened.T


def _chunks(hidden: Tensor, weight: Tensor, ids: Tensor) -> Iterator[slice]:
    """Even chunks: a last one of a single row would be compiled anew."""
    rows, most = len(hidden), CHUNK_LOGITS[hidden.device.type]
    if hidden.is_cuda and ids.shape[1] > 1:  # their gradients are scattered into a further buffer
        most //= 2
    count = -(-rows // max(1, most // len(weight)))
    return (slice(rows * index // count, rows * (index + 1) // count) for index in range(count))


def _parts(logits: Tensor, *per_row: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """All rows at once for a GPU's fused kernels, and a few at a time on a CPU."""
    count = len(logits) if logits.is_cuda else max(1, _CACHED_LOGITS // logits.shape[1])
    return zip(*(each.split(count) for each in (logits, *per_row)), strict=True)


def _to_gradient(
    logits: Tensor, ids: Tensor, per_row: Tensor, scale: float, cap: float | None, dtype: torch.dtype
) -> Tensor:
    """The logits' gradient in `dtype`, which on a CPU takes their place."""
    if logits.is_cuda:
        return _logits_gradient(logits, ids, per_row, scale, cap, dtype)
    for part, own_ids, own_per_row in _parts(logits, ids, per_row):
        part.copy_(_logits_gradient(part, own_ids, own_per_row, scale, cap, logits.dtype))
    return logits.to(dtype)


def _scaled(logits: Tensor, scale: float, cap: float | None) -> Tensor:
    return logits * scale if cap is None else (logits / cap).tanh() * (cap * scale)


@fused
def _statistics(logits: Tensor, ids: Tensor, scale: float, cap: float | None) -> Tensor:
    """Over this rank's vocabulary: the log of its mass, its entropy, and each id's logit or -inf."""
    scaled = _scaled(logits, scale, cap)
    log_mass = scaled.logsumexp(1, keepdim=True)
    logprobs = scaled - log_mass
    inside = ids.clamp(0, logits.shape[1] - 1)
    picked = torch.where(inside == ids, scaled.gather(1, inside), -torch.inf)
    return torch.cat([log_mass, -(logprobs.exp() * logprobs).sum(1, keepdim=True), picked], 1)


def _likeliest(logits: Tensor, k: int, scale: float, cap: float | None, first_token: int) -> list[Tensor]:
    """This rank's k largest logits, and their ids, which float32 holds exactly up to 16 million."""
    values, ids = logits.topk(min(k, logits.shape[1]))
    missing = (0, k - ids.shape[1])
    return [
        F.pad(_scaled(values, scale, cap), missing, value=-torch.inf),
        F.pad((ids + first_token).float(), missing, value=-1),
    ]


@fused
def _logits_gradient(
    logits: Tensor, ids: Tensor, per_row: Tensor, scale: float, cap: float | None, dtype: torch.dtype
) -> Tensor:
    normaliser, entropy, entropy_grad, logprobs_grad = per_row.split([1, 1, 1, ids.shape[1]], 1)
    logprobs = _scaled(logits, scale, cap) - normaliser
    summed = logprobs_grad.sum(1, keepdim=True)
    through_softmax = logprobs.exp() * (summed + entropy_grad * (logprobs + entropy))
    if ids.shape[1] == 1:  # a comparison fuses with the rest, as a scatter does not
        is_target = torch.arange(logits.shape[1], device=logits.device) == ids
        gradient = torch.where(is_target, logprobs_grad, 0.0) - through_softmax
    else:
        inside = ids.clamp(0, logits.shape[1] - 1)
        gradient = (-through_softmax).scatter_add_(1, inside, logprobs_grad.where(inside == ids, 0))
    slope = scale if cap is None else scale * (1 - (logits / cap).tanh().square())
    return (gradient * slope).to(dtype)
