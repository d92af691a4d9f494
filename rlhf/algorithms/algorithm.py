"""What the training loop asks of an algorithm, put together from the parts that the settings name."""

import torch
from torch import Tensor

from rlhf.algorithms import plugins, ragged
from rlhf.algorithms.advantages import ESTIMATORS
from rlhf.algorithms.kl import KL_ESTIMATORS, adapted
from rlhf.algorithms.losses import SURROGATES, PolicyLoss, ValueLoss
from rlhf.config.algorithm import AlgorithmSettings
from workers.batch import Batch, Columns, Loss


class Algorithm:
    def __init__(self, settings: AlgorithmSettings, max_response_tokens: int) -> None:
        self.settings = settings
        self._max_response_tokens = max_response_tokens
        self._estimator = ESTIMATORS.get(settings.advantage) or plugins.load_estimator(settings.advantage)
        self._surrogate = SURROGATES.get(settings.loss) or plugins.load_surrogate(settings.loss)

    def informative(self, batch: Batch) -> Tensor:
        """For each prompt, whether its scored responses differ in `unshaped_reward`."""
        scored = batch["unshaped_reward"].isfinite()
        reward, group = batch["unshaped_reward"][scored], batch.group[scored]
        blank = reward.new_zeros(len(batch.prompt_lengths))
        low, high = (
            blank.scatter_reduce(0, group, reward, how, include_self=False) for how in ("amin", "amax")
        )
        return low < high

    def with_advantages(self, batch: Batch, kl_coef: float) -> Batch:
        """Adds `advantages`, the `mask` of tokens that count in the losses and, with a critic, `returns`."""
        settings = self.settings
        scored = batch["reward"].isfinite()
        if settings.needs_greedy:
            scored &= batch["greedy_reward"].isfinite()
        mask = ragged.spread(batch, scored)
        if "mask" in batch:
            mask &= batch["mask"]
        estimates = self._estimates(ragged.compact(batch, mask), kl_coef)
        columns = {name: ragged.expand(column, mask) for name, column in estimates.items()}
        if settings.mask_truncated:
            mask &= ragged.spread(batch, ~batch["truncated"])
            columns["advantages"].mul_(mask)
        if settings.whiten:
            ragged.whiten_(columns["advantages"], mask)
        return batch.with_per_token(mask=mask, **columns)

    def policy_loss(self, update: Batch, kl_coef: float) -> tuple[Batch, Loss]:
        """What the workers need for one optimizer step of the actor."""
        names = ["advantages", "sampler_logprobs"]
        names += ["old_logprobs"] if "old_logprobs" in update else []
        names += ["ref_logprobs"] if kl_coef else []
        batch, tokens = self._weighted(update, names)
        return batch, PolicyLoss(self._surrogate, self.settings, kl_coef, tokens)

    def value_loss(self, update: Batch) -> tuple[Batch, Loss]:
        """What the workers need for one optimizer step of the critic."""
        clip = self.settings.value_clip
        batch, tokens = self._weighted(update, ["returns"] if clip is None else ["returns", "values"])
        return batch, ValueLoss(clip, tokens)

    def next_kl_coef(self, kl_coef: float, batch: Batch) -> float:
        """The coefficient for the step after the one that gave this batch, from `with_advantages`."""
        if self.settings.kl_target is None or not kl_coef or not batch["mask"].any():
            return kl_coef
        kl = self._kl(batch).numpy()[batch["mask"].numpy()].mean()
        return adapted(kl_coef, float(kl), self.settings.kl_target)

    def _estimates(self, batch: Batch, kl_coef: float) -> Columns:
        names = ("advantages", "returns") if self.settings.needs_critic else ("advantages",)
        if not len(batch):
            return {name: torch.zeros(0) for name in names}
        result = self._estimator(self._with_rewards(batch, kl_coef), self.settings)
        columns = (column.float() for column in (result if isinstance(result, tuple) else [result]))
        return {
            name: ragged.spread(batch, column) if len(column) == len(batch) else column
            for name, column in zip(names, columns, strict=True)
        }

    def _with_rewards(self, batch: Batch, kl_coef: float) -> Batch:
        reward = batch["reward"]
        if kl_coef and self.settings.kl_in == "reward":
            token_rewards = self._kl(batch).mul_(-kl_coef)
            total = reward + ragged.total(batch, token_rewards)
        else:
            token_rewards, total = ragged.zeros(len(batch.response_ids)), reward
        token_rewards[batch.response_lengths.cumsum(0) - 1] += reward
        return batch.with_per_token(token_rewards=token_rewards).with_per_response(reward=total)

    def _kl(self, batch: Batch) -> Tensor:
        kl = ragged.zeros(len(batch.response_ids))
        columns = (kl, batch["sampler_logprobs"], batch["ref_logprobs"])
        for piece, sampler, reference in zip(*(each.split(ragged.PIECE) for each in columns), strict=True):
            piece.copy_(KL_ESTIMATORS[self.settings.kl_estimator](sampler - reference))
        return kl

    def _weighted(self, update: Batch, names: list[str]) -> tuple[Batch, int]:
        """These columns, the mask and the `weight` of each response's tokens; and how many tokens count."""
        lengths = ragged.count(update, update["mask"])
        tokens, responses = max(int(lengths.sum()), 1), max(int(lengths.count_nonzero()), 1)
        divisor = {
            "token": torch.full_like(lengths, tokens),
            "sequence": responses * lengths.clamp(min=1),
            "constant": torch.full_like(lengths, responses * self._max_response_tokens),
        }[self.settings.average]
        batch = update.bare().with_per_token(**{name: update[name] for name in ["mask", *names]})
        return batch.with_per_response(weight=1 / divisor), tokens
