"""What the training loop asks of an algorithm, put together from the parts that the settings name."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from rlhf.algorithms import plugins, ragged
from rlhf.algorithms.advantages import ESTIMATORS
from rlhf.algorithms.kl import KL_ESTIMATORS, adapted
from rlhf.algorithms.losses import SURROGATES, PolicyLoss, ValueLoss, with_teacher
from rlhf.config.algorithm import AlgorithmSettings
from rlhf.config.schemas import Config, SampledBatchSettings
from rlhf.data.prompts import Prompt
from workers.batch import Batch, Columns, Loss


class Need(NamedTuple):
    """A column of the batch, and the role and the output that give it."""

    column: str
    role: str
    output: str


_NEEDS = {
    "reference": Need("ref_logprobs", "reference", "logprobs"),
    "critic": Need("values", "critic", "values"),
    "teacher": Need("teacher_logprobs", "teacher", "logprobs"),
    "actor": Need("old_logprobs", "actor", "logprobs"),
}


def informative(batch: Batch) -> Tensor:
    """For each prompt, whether its scored responses differ in `unshaped_reward`."""
    scored = batch["unshaped_reward"].isfinite()
    reward, group = batch["unshaped_reward"][scored], batch.group[scored]
    blank = reward.new_zeros(len(batch.prompt_lengths))
    low, high = (blank.scatter_reduce(0, group, reward, how, include_self=False) for how in ("amin", "amax"))
    return low < high


class Algorithm:
    def __init__(
        self,
        settings: AlgorithmSettings,
        max_response_tokens: int,
        user: Mapping[str, Any] = {},
        has_teacher: bool = False,
        cuts_the_tail: bool = False,
    ) -> None:
        """If the sampler `cuts_the_tail`, by top-p or top-k, its log-probs are not the policy's."""
        self.settings, self._has_teacher, self._cuts_the_tail = settings, has_teacher, cuts_the_tail
        self._max_response_tokens = max_response_tokens
        self._gap_name = "rollout/truncation_gap" if cuts_the_tail else "rollout/logprob_gap"
        advantage, loss = settings.advantage, settings.loss
        self._estimator = ESTIMATORS.get(advantage) or plugins.load_estimator(advantage, dict(user))
        self._surrogate = SURROGATES.get(loss) or plugins.load_surrogate(loss, dict(user))
        self.logged: dict[str, float] = {}  # by an advantage function of the user's, in the latest step

    @classmethod
    def of(cls, config: Config) -> Self:
        rollout, has_teacher = config.rollout, bool(config.teacher.path)
        return cls(
            config.algorithm, rollout.max_response_tokens, config.user, has_teacher, rollout.cuts_the_tail
        )

    def begin_step(self, prompts: Sequence[Prompt], batch: Batch) -> Batch:
        """Let the user's functions find each response's row of the data, by the column `prompt`."""
        self.logged = {}
        if isinstance(self._estimator, plugins.PluginEstimator):
            self._estimator = self._estimator.knowing(prompts)
        if isinstance(self._surrogate, plugins.PluginSurrogate):
            self._surrogate = self._surrogate.knowing(prompts)
        return batch.with_per_response(prompt=batch.group)

    def needs(self, batch: Batch, sizes: SampledBatchSettings, step: int) -> list[Need]:
        """The forward passes that must come before the advantages."""
        settings = self.settings
        roles = [role for role in settings.roles if role != "actor"] + ["teacher"] * self._has_teacher
        # With one update the old policy is the current one, so the training pass gives its log-probs.
        one_update = sizes.passes == 1 and len(batch.prompt_lengths) <= sizes.mini_batch_prompts
        for_kl = (
            self._cuts_the_tail and settings.kl_coef and (settings.kl_in == "reward" or settings.kl_target)
        )
        if for_kl or not (one_update and self._trains_actor(step)):
            roles.append("actor")
        return [_NEEDS[role] for role in roles]

    def mini_batches(self, batch: Batch, sizes: SampledBatchSettings) -> Iterator[Batch]:
        """The samples of each optimizer step, over all of `batch.passes`."""
        mini_batch_of = batch.group // sizes.mini_batch_prompts
        for index in mini_batch_of.unique().tolist() * sizes.passes:
            mini_batch = batch.select(torch.nonzero(mini_batch_of == index)[:, 0])
            if mini_batch["mask"].any():  # or Adam would move the weights on momentum alone
                yield mini_batch

    def losses(self, mini_batch: Batch, kl_coef: float, step: int) -> Iterator[tuple[str, Batch, Loss]]:
        """Each role that learns from this mini-batch, with what the trainers need for that."""
        if self.settings.needs_critic:
            yield "critic", *self.value_loss(mini_batch)
        if self._trains_actor(step):
            yield "actor", *self.policy_loss(mini_batch, kl_coef)

    def metrics(self, batch: Batch, kl_coef: float, step: int) -> dict[str, float]:
        """Those of a step that no loss measures."""
        metrics = self.logged | ({"actor/kl_coef": kl_coef} if kl_coef else {})
        if not self._trains_actor(step):
            gap = batch["old_logprobs"] - batch["sampler_logprobs"]
            gap = gap[batch["mask"]] if "after" in batch else gap
            metrics[self._gap_name] = gap.abs().mean().item()
        return metrics

    def _trains_actor(self, step: int) -> bool:
        return step > self.settings.critic_warmup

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
        names += [name for name in ("old_logprobs", "teacher_logprobs") if name in update]
        names += ["ref_logprobs"] if kl_coef else []
        batch, tokens = self._weighted(update, names)
        if isinstance(self._surrogate, plugins.PluginSurrogate):  # it may read any column, a callback's too
            batch = update.with_per_response(weight=batch["weight"])
        return batch, PolicyLoss(self._surrogate, self.settings, kl_coef, tokens, self._gap_name)

    def as_trained(self, batch: Batch) -> Batch:
        """The batch with the advantages that the loss uses, for the samples that are written out."""
        if "teacher_logprobs" not in batch:
            return batch
        old = batch["old_logprobs" if "old_logprobs" in batch else "sampler_logprobs"]
        return with_teacher(batch, old, self.settings)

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
        batch = self._with_rewards(batch, kl_coef)
        if isinstance(self._estimator, plugins.PluginEstimator):
            result = self._estimator(batch, self.settings, self.logged)
        else:
            result = self._estimator(batch, self.settings)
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
        columns = (
            kl,
            batch["old_logprobs" if self._cuts_the_tail else "sampler_logprobs"],
            batch["ref_logprobs"],
        )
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
