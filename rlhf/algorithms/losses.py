"""Policy and value losses. They run on the workers, one micro-batch at a time, and never wait for the device.

A micro-batch brings each response's `weight` and a loss knows its update's number of `tokens`, so the
results of any split of the update add up to those of the whole.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from rlhf.algorithms.kl import KL_ESTIMATORS, MAX_LOG_RATIO
from rlhf.algorithms.rejection import rejected, response_means
from rlhf.algorithms.top_k import divergence, expected_score
from rlhf.config.algorithm import AlgorithmSettings
from workers.batch import Batch, Columns

type Surrogate = Callable[..., tuple[Tensor, Tensor]]
"""From new and old log-probs to each token's loss, and whether the token was clipped.

It also gets the batch and the settings, and by name the model's `outputs`, their masked `entropy`, and the
`measures` that it may add to.
"""


def ppo(
    logprobs: Tensor, old: Tensor, batch: Batch, settings: AlgorithmSettings, **_: Any
) -> tuple[Tensor, Tensor]:
    return _clipped(_ratio(logprobs - old), batch["advantages"], settings)


def gspo(
    logprobs: Tensor, old: Tensor, batch: Batch, settings: AlgorithmSettings, **_: Any
) -> tuple[Tensor, Tensor]:
    mean_log_ratio = response_means(batch, logprobs.detach() - old)
    # The response's ratio with the token's own gradient, which also serves advantages that vary by token.
    return _clipped(_ratio(mean_log_ratio + (logprobs - logprobs.detach())), batch["advantages"], settings)


def cispo(
    logprobs: Tensor, old: Tensor, batch: Batch, settings: AlgorithmSettings, **_: Any
) -> tuple[Tensor, Tensor]:
    ratio = _ratio(logprobs.detach() - old)
    bounded = ratio.clamp(1 - settings.clip_low, 1 + settings.clip_high)
    return -bounded * batch["advantages"] * logprobs, bounded != ratio


def gmpo(
    logprobs: Tensor, old: Tensor, batch: Batch, settings: AlgorithmSettings, **_: Any
) -> tuple[Tensor, Tensor]:
    """The geometric mean of a response's ratios, each clipped first, and by its logarithm."""
    advantages, log_ratio = batch["advantages"].where(batch["mask"], 0), logprobs - old
    bounded = torch.where(
        advantages < 0, log_ratio.clamp(min=-settings.clip_low), log_ratio.clamp(max=settings.clip_high)
    )
    ratio = _ratio(response_means(batch, bounded.where(advantages != 0, 0)))
    return -advantages * ratio, (bounded != log_ratio) & (advantages != 0)


def dppo(
    distance: Callable[[Tensor, Tensor], Tensor],
    logprobs: Tensor,
    old: Tensor,
    batch: Batch,
    settings: AlgorithmSettings,
    **_: Any,
) -> tuple[Tensor, Tensor]:
    """A token gives no gradient once its probability has moved too far the way that its advantage pushes."""
    advantages, new = batch["advantages"], logprobs.detach()
    moved = distance(new, old)
    too_far = torch.where(
        advantages > 0, (new > old) & (moved > settings.clip_high), (new < old) & (moved > settings.clip_low)
    )
    weights = _ratio(new - old).clamp(max=settings.dual_clip or torch.inf).where(~too_far, 0)
    return -weights * advantages * logprobs, too_far


def _binary_variation(new: Tensor, old: Tensor) -> Tensor:
    return (new.exp() - old.exp()).abs()


def _binary_kl(new: Tensor, old: Tensor) -> Tensor:
    """KL(old, new) over two outcomes: the sampled token, and any other."""
    new_rest, old_rest = -new.expm1(), -old.expm1()
    return old.exp() * (old - new) + old_rest * ((old_rest + 1e-8) / (new_rest + 1e-8)).log()


def sapo(
    logprobs: Tensor, old: Tensor, batch: Batch, settings: AlgorithmSettings, **_: Any
) -> tuple[Tensor, Tensor]:
    """A sigmoid of the ratio in the place of the clip. Its slope at a ratio of 1 is 1."""
    temperatures = torch.where(batch["advantages"] > 0, *settings.sapo_temperatures)
    gate = 4 / temperatures * (temperatures * (_ratio(logprobs - old) - 1)).sigmoid()
    return -batch["advantages"] * gate, torch.zeros_like(batch["mask"])


def reinforce(logprobs: Tensor, old: Tensor, batch: Batch, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
    """The plain policy gradient, with no ratio."""
    return -batch["advantages"] * logprobs, torch.zeros_like(batch["mask"])


def score_centering(
    logprobs: Tensor, old: Tensor, batch: Batch, settings: AlgorithmSettings, outputs: Columns, **_: Any
) -> tuple[Tensor, Tensor]:
    """The weighted score less its mean under the sampler. The weights are those of the current policy."""

    def weight(log_ratio: Tensor) -> Tensor:
        return _sampler_weight(log_ratio, settings) * ~_is_outside(log_ratio, settings)

    policy = _logprobs_at("sampler_top_ids", outputs, batch)
    policy = policy - outputs["kept_mass"].log()[:, None] if "kept_mass" in outputs else policy
    score = weight(logprobs.detach() - batch["sampler_logprobs"]) * logprobs
    centred = score - expected_score(policy, batch["sampler_top_logprobs"], weight)
    return -batch["advantages"] * centred, torch.zeros_like(batch["mask"])


SURROGATES: dict[str, Surrogate] = {
    "ppo": ppo,
    "gspo": gspo,
    "cispo": cispo,
    "gmpo": gmpo,
    "dppo_tv": partial(dppo, _binary_variation),
    "dppo_kl": partial(dppo, _binary_kl),
    "sapo": sapo,
    "reinforce": reinforce,
    "score_centering": score_centering,
}


def _logprobs_at(column: str, outputs: Mapping[str, Tensor], batch: Batch) -> Tensor:
    """(tokens, k), in which a masked position has no tokens."""
    return outputs[f"logprobs_at_{column}"].where(batch["mask"][:, None], -torch.inf)


def _sampler_weight(log_ratio: Tensor, settings: AlgorithmSettings) -> Tensor:
    cap = settings.sampler_cap
    return torch.ones_like(log_ratio) if cap is None else _ratio(log_ratio).clamp(max=cap)


def _is_outside(log_ratio: Tensor, settings: AlgorithmSettings) -> Tensor:
    low, high = settings.sampler_mask or (0, torch.inf)
    return (_ratio(log_ratio) < low) | (_ratio(log_ratio) > high)


def _ratio(log_ratio: Tensor) -> Tensor:
    return log_ratio.clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO).exp()


def _clipped(ratio: Tensor, advantages: Tensor, settings: AlgorithmSettings) -> tuple[Tensor, Tensor]:
    """PPO's pessimistic minimum, written as the one bound that applies for each sign of the advantage."""
    if_negative = ratio.clamp(1 - settings.clip_low, settings.dual_clip)
    bounded = torch.where(advantages < 0, if_negative, ratio.clamp(max=1 + settings.clip_high))
    return -advantages * bounded, (bounded != ratio) & (advantages != 0)


def _teachers_share(term: Tensor, settings: AlgorithmSettings) -> Tensor:
    most = settings.teacher_clip
    return settings.teacher_coef * (term.clamp(-most, most) if most else term)


def with_teacher(batch: Batch, old: Tensor, settings: AlgorithmSettings) -> Batch:
    """The batch with on-policy distillation's term in its advantages."""
    if settings.teacher_top_k:  # whose term is a loss of its own
        return batch
    gain = _teachers_share((batch["teacher_logprobs"] - old).where(batch["mask"], 0), settings)
    return batch.with_per_token(advantages=batch["advantages"] + gain)


@dataclass(frozen=True)
class PolicyLoss:
    surrogate: Surrogate
    settings: AlgorithmSettings
    kl_coef: float
    tokens: int
    gap_name: str = "rollout/logprob_gap"

    def __call__(self, outputs: Mapping[str, Tensor], batch: Batch) -> tuple[Tensor, Columns]:
        settings, mask = self.settings, batch["mask"]
        # Masking the inputs, and not just the result, keeps whatever a dead token holds out of the gradient.
        logprobs, entropy = outputs["logprobs"].where(mask, 0), outputs["entropy"].where(mask, 0)
        old = batch["old_logprobs"].where(mask, 0) if "old_logprobs" in batch else logprobs.detach()
        sampler = batch["sampler_logprobs"].where(mask, 0)
        gap = old - sampler
        anchor = sampler if settings.old_policy == "sampler" else old

        measures = {
            "actor/entropy": entropy,
            "actor/old_kl": KL_ESTIMATORS["k3"](anchor - logprobs.detach()),
            self.gap_name: gap.abs(),
        }
        if "teacher_logprobs" in batch:  # here, where the old log-probs need no pass of their own
            measures["actor/teacher_kl"] = old - batch["teacher_logprobs"]
            batch = with_teacher(batch, old, settings)
        offered = {"outputs": outputs, "entropy": entropy, "measures": measures}
        losses, clipped = self.surrogate(logprobs, anchor, batch, settings, **offered)
        measures["actor/clip_fraction"] = clipped
        is_weighted = self.surrogate is score_centering  # already, by the sampler's cap and mask
        weighed = batch.spread(batch.sum_responses(gap)) if settings.sampler_level == "sequence" else gap
        if settings.sampler_cap and settings.weighs_by_sampler:
            losses = losses if is_weighted else losses * _sampler_weight(weighed, settings)
            measures["rollout/capped_fraction"] = _ratio(weighed) > settings.sampler_cap
        if settings.sampler_reject:
            measures["rollout/rejected_fraction"] = left_out = rejected(gap, batch, settings.sampler_reject)
            losses = losses.where(~left_out, 0)
        if "kept_mass" in outputs:
            measures["rollout/kept_mass"] = outputs["kept_mass"]
        if "teacher_top_ids" in batch:
            policy, teacher = _logprobs_at("teacher_top_ids", outputs, batch), batch["teacher_top_logprobs"]
            measures["actor/teacher_divergence"] = term = divergence(
                settings.teacher_divergence, policy, teacher
            )
            measures["actor/teacher_top_mass"] = teacher.exp().sum(1)
            losses = losses + _teachers_share(term, settings)
        if "ref_logprobs" in batch:
            kl = KL_ESTIMATORS[settings.kl_estimator](logprobs - batch["ref_logprobs"].where(mask, 0))
            measures["actor/ref_kl"] = kl
            if settings.kl_in == "loss":
                losses = losses + self.kl_coef * kl
        if settings.entropy_coef:
            losses = losses - settings.entropy_coef * entropy
        if settings.sampler_mask:
            measures["rollout/masked_fraction"] = outside = _is_outside(weighed, settings)
            losses = losses if is_weighted else losses.where(~outside, 0)
        return _reduce("actor/loss", losses, measures, batch, self.tokens)


@dataclass(frozen=True)
class ValueLoss:
    clip: float | None
    tokens: int

    def __call__(self, outputs: Mapping[str, Tensor], batch: Batch) -> tuple[Tensor, Columns]:
        values, returns = outputs["values"].where(batch["mask"], 0), batch["returns"]
        errors = (values - returns).square()
        measures = {"critic/value": values, "critic/return": returns}
        if self.clip is not None:
            old = batch["values"]
            bounded_errors = (values.clamp(old - self.clip, old + self.clip) - returns).square()
            measures["critic/clip_fraction"] = clipped = bounded_errors > errors
            errors = bounded_errors.where(clipped, errors)
        return _reduce("critic/loss", errors / 2, measures, batch, self.tokens)


def _reduce(
    name: str, losses: Tensor, measures: Columns, batch: Batch, tokens: int
) -> tuple[Tensor, Columns]:
    mask = batch["mask"]
    loss = (losses.where(mask, 0) * batch.spread(batch["weight"])).sum()
    means = {key: measure.detach().where(mask, 0).sum() / tokens for key, measure in measures.items()}
    return loss, {name: loss.detach(), **means}
