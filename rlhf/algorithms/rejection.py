"""Which tokens `algorithm.sampler_reject` leaves out, since the sampler was too far from the policy there."""

import math
from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from rlhf.algorithms.kl import MAX_LOG_RATIO
from workers.batch import Batch

# Estimates of KL(sampler, policy), from the policy's log-prob less the sampler's. None is capped.
_ESTIMATES: dict[str, Callable[[Tensor], Tensor]] = {
    "k1": torch.neg,
    "k2": lambda gap: gap.square() / 2,
    "k3": lambda gap: gap.expm1() - gap,
}


def response_means(batch: Batch, values: Tensor) -> Tensor:
    """For each token, its response's mean over the mask. The values must be 0 outside the mask."""
    lengths = batch.sum_responses(batch["mask"].to(values.dtype)).clamp(min=1)
    return batch.spread(batch.sum_responses(values) / lengths)


def rejected(gap: Tensor, batch: Batch, criteria: Mapping[str, float | tuple[float, float]]) -> Tensor:
    """Whether each token fails any criterion. `gap` is 0 outside the mask."""
    failing = torch.zeros_like(batch["mask"])
    for name, bound in criteria.items():
        level, _, kind = name.rpartition("_")
        estimates = _ESTIMATES[kind](gap.clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO))
        if level == "seq_sum":
            estimates = batch.spread(batch.sum_responses(estimates))
        elif level == "seq_mean":
            estimates = response_means(batch, estimates)
        low, high = map(math.log, bound) if isinstance(bound, tuple) else (-math.inf, bound)
        outside = (estimates < low) | (estimates > high)
        failing |= batch.spread(batch.sum_responses(outside.float()) > 0) if level == "seq_max" else outside
    return failing
