"""Advantage estimators.

Each sees only scored responses and only the policy's own tokens. `token_rewards` holds the KL penalty,
any rewards for tokens and turns, and the score on the last token. `reward` is its sum over the response.
An estimator returns advantages for each response or each token; with a critic also the critic's targets.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from rlhf.algorithms.ragged import discount_, spread, zeros
from rlhf.config.algorithm import AlgorithmSettings
from workers.batch import Batch

type Log = Callable[[str, float], None]  # takes one of the step's metrics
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
    estimator.__name__: estimator for estimator in (gae, grpo, dr_grpo, rloo, reinforce, remax)
}
