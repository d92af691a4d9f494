"""Advantage estimators.

Each sees only scored responses and only the policy's own tokens. `token_rewards` holds the KL penalty,
any rewards for tokens and turns, and the score on the last token. `reward` is its sum over the response.
An estimator returns advantages for each response or each token; with a critic also the critic's targets.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from models.errors import UserError
from rlhf.algorithms.ragged import discount_, spread, zeros
from rlhf.config.algorithm import AlgorithmSettings
from workers.batch import Batch

type Log = Callable[[dict[str, float]], None]  # adds to the step's metrics
type Estimator = Callable[..., Tensor | tuple[Tensor, Tensor]]  # of the batch, the settings and `log=`


def gae(batch: Batch, settings: AlgorithmSettings, **_: Any) -> tuple[Tensor, Tensor]:
    values, rewards = batch["values"], batch["token_rewards"]
    last = batch.response_lengths.cumsum(0) - 1
    errors = torch.sub(rewards, values, out=zeros(len(values)))
    final_errors = errors[last]  # what follows a response's last token is another response
    errors[:-1].add_(values[1:], alpha=settings.gamma)
    errors[last] = final_errors
    advantages = discount_(batch, errors, settings.gamma * settings.lam)
    return advantages, torch.add(advantages, values, out=zeros(len(values)))


def grpo(batch: Batch, settings: AlgorithmSettings, **_: Any) -> Tensor:
    centred, size = _centred(batch)
    variance = _group_sum(batch, centred.square()) / (size - 1).clamp(min=1)
    return centred / (variance.sqrt() + 1e-6)


def dr_grpo(batch: Batch, settings: AlgorithmSettings, **_: Any) -> Tensor:
    return _centred(batch)[0]


def rloo(batch: Batch, settings: AlgorithmSettings, **_: Any) -> Tensor:
    centred, size = _centred(batch)
    return centred * size / (size - 1).clamp(min=1)


def reinforce(batch: Batch, settings: AlgorithmSettings, **_: Any) -> Tensor:
    return _to_go(batch, settings.gamma)


def remax(batch: Batch, settings: AlgorithmSettings, **_: Any) -> Tensor:
    return _to_go(batch, 1.0).sub_(spread(batch, batch["greedy_reward"]))


def gpg(batch: Batch, settings: AlgorithmSettings, **_: Any) -> Tensor:
    """Centred rewards, scaled up by the share of the step's responses that have earned nothing."""
    return _centred(batch)[0] * len(batch) / max(int(batch["reward"].count_nonzero()), 1)


def gdpo(batch: Batch, settings: AlgorithmSettings, **_: Any) -> Tensor:
    """The weighted sum of GRPO's advantage for each part of the reward."""
    total = torch.zeros(len(batch), dtype=torch.float64)
    weights = settings.gdpo_weights or [1.0] * len(settings.gdpo_parts)
    for name, weight in zip(settings.gdpo_parts, weights, strict=True):
        part = batch["reward"] if name == "total" else _part(batch, name)
        has = part.isfinite()  # one that a function has passed over is not compared with its group
        total[has] += (
            weight * grpo(batch.with_per_response(reward=part).select(has), settings) if has.any() else 0
        )
    return total


def _part(batch: Batch, name: str) -> Tensor:
    """NaN where it does not apply. A response on which the reward has failed gets the step's lowest."""
    scores = [each and each.score for each in batch.episodes or [None] * len(batch)]
    values = torch.tensor([each.parts.get(name, torch.nan) if each else torch.nan for each in scores])
    failed = torch.tensor([bool(each and each.failure) for each in scores])
    if values.isnan().all():
        if failed.all():
            return values
        known = dict.fromkeys(part for each in scores if each for part in each.parts)
        raise UserError(
            f"algorithm.gdpo_parts: no reward of this step has {name!r}. There are: total, {', '.join(known)}"
        )
    return values.where(~(failed & values.isnan()), values[values.isfinite()].min())


def otb(batch: Batch, settings: AlgorithmSettings, **_: Any) -> Tensor:
    """The return less the optimal token baseline: at each position, the group's mean return, weighted by
    each response's squared gradient norms so far. `sharp_logprobs` are the policy's at half the temperature.
    """
    old = batch["old_logprobs"]
    squares = (2 * old - batch["sharp_logprobs"]).exp()  # the sum of all squared probabilities
    norms = (1 - 2 * old.exp() + squares).clamp(min=0)  # of the gradient with respect to the logits
    if settings.sampler_cap and settings.weighs_by_sampler:
        norms *= (old - batch["sampler_logprobs"]).exp().clamp(max=settings.sampler_cap).square()
    advantages = _to_go(batch, 1.0)
    returns, weights = batch.split(advantages), [each.cumsum(0) for each in batch.split(norms)]
    for group in batch.group.unique():
        rows = (batch.group == group).nonzero()[:, 0].tolist()
        if len(rows) < 2:
            continue
        own_returns, own_weights = (pad_sequence([each[row] for row in rows]) for each in (returns, weights))
        baseline = (own_returns * own_weights).sum(1) / (own_weights.sum(1) + 1e-8)
        baseline[sorted(len(returns[row]) for row in rows)[-2] :] = 0  # the longest would be its own baseline
        for row in rows:
            returns[row].sub_(baseline[: len(returns[row])])
    return advantages


def _to_go(batch: Batch, gamma: float) -> Tensor:
    rewards = batch["token_rewards"]
    return discount_(batch, zeros(len(rewards)).copy_(rewards), gamma)


def _centred(batch: Batch) -> tuple[Tensor, Tensor]:
    """Each reward minus its group's mean, and the size of that group."""
    # In float32 the mean of equal rewards is off by a rounding, which GRPO would divide by 1e-6.
    reward = batch["reward"].double()
    size = _group_sum(batch, torch.ones_like(reward))
    return reward - _group_sum(batch, reward) / size, size


def _group_sum(batch: Batch, values: Tensor) -> Tensor:
    return torch.bincount(batch.group, values)[batch.group]


ESTIMATORS: dict[str, Estimator] = {
    estimator.__name__: estimator
    for estimator in (gae, grpo, dr_grpo, rloo, reinforce, remax, gpg, gdpo, otb)
}
