"""What the training loop asks of an algorithm, put together from the parts that the settings name."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from rlhf.algorithms import plugins, ragged
from rlhf.algorithms.advantages import ESTIMATORS, Log
from rlhf.algorithms.kl import KL_ESTIMATORS, adapted
from rlhf.algorithms.losses import SURROGATES, PolicyLoss, Surrogate, ValueLoss, with_teacher
from rlhf.config.schemas import Config
from workers.batch import Batch, Columns, Loss

_OF_TEACHERS = ("teacher_logprobs", "teacher_top_ids", "teacher_top_logprobs")


def _spreads(batch: Batch, advantages: Tensor, returns: Tensor | None = None) -> dict[str, float]:
    """The spread of the advantages before any whitening, and the critic's explained variance."""
    values, (mean, variance) = advantages.numpy(), ragged.moments(ragged.pieces(advantages))
    measures = {"mean": mean, "std": variance**0.5, "min": values.min(), "max": values.max()}
    metrics = {f"advantage/{name}": float(value) for name, value in measures.items()}
    # Equal returns differ by the rounding of advantage + value.
    if returns is not None and (variance := ragged.moments(ragged.pieces(returns))[1]) > 1e-10:
        errors = map(np.subtract, ragged.pieces(returns), ragged.pieces(batch["values"]))
        metrics["critic/explained_variance"] = 1 - ragged.moments(errors)[1] / variance
    return metrics


def _rewarding(batch: Batch, mask: Tensor) -> Batch:
    """The batch with a masked token's reward on the last token before it that counts, else on the first."""
    if "token_rewards" not in batch or not batch["token_rewards"][~mask].any():
        return batch
    moved = torch.zeros_like(batch["token_rewards"])
    for rewards, own, counts in zip(*map(batch.split, (batch["token_rewards"], moved, mask)), strict=True):
        if counts.any():
            own.index_add_(0, counts.nonzero()[(counts.cumsum(0) - 1).clamp(min=0), 0], rewards)
    return batch.with_per_token(token_rewards=moved)


def _has_replays(batch: Batch) -> bool:
    return "replayed" in batch and bool(batch["replayed"].any())


class Algorithm:
    """The arithmetic of a step: which model outputs it needs, its advantages, and its updates' losses."""

    def __init__(self, config: Config) -> None:
        """Loads the user's advantage function and loss, if the settings name them."""
        self.settings, self.sizes, self.rollout = config.algorithm, config.batch, config.rollout
        advantage, loss = self.settings.advantage, self.settings.loss
        self.estimator = ESTIMATORS.get(advantage) or plugins.load_estimator(advantage, config.user)
        self.own_loss = None if loss in SURROGATES else plugins.load_loss(loss, config.user)

    def needs(self, batch: Batch, step: int) -> Iterator[tuple[str, str, str]]:
        """The forward passes before the advantages: a column, a role, and its output that fills it."""
        settings, sizes = self.settings, self.sizes
        if settings.kl_coef:
            yield "ref_logprobs", "reference", "logprobs"
        if settings.needs_critic:
            yield "values", "critic", "values"
        # With one update the old policy is the current one, so the training pass gives its log-probs.
        one_update = sizes.passes == 1 and len(batch.prompt_lengths) <= sizes.mini_batch_prompts
        measures_kl = settings.kl_coef and (settings.kl_in == "reward" or settings.kl_target)
        for_kl = measures_kl and not self._sampled_the_policy(batch)
        for_loss = not one_update and settings.old_policy == "trainer"
        if for_kl or for_loss or settings.advantage == "otb" or not self._trains_actor(step):
            yield "old_logprobs", "actor", "logprobs"

    def updates(self, batch: Batch, kl_coef: float, step: int) -> Iterator[tuple[str, Batch, Loss]]:
        """Each optimizer step's role, mini-batch and loss, over all of `batch.passes`."""
        mini_batch_of = batch.group // self.sizes.mini_batch_prompts
        for index in mini_batch_of.unique().tolist() * self.sizes.passes:
            mini_batch = batch.select(mini_batch_of == index)
            if not mini_batch["mask"].any():  # Adam would move the weights on momentum alone
                continue
            if self.settings.needs_critic:
                yield "critic", *self.value_loss(mini_batch)
            if self._trains_actor(step):
                yield "actor", *self.policy_loss(mini_batch, kl_coef)

    def metrics(self, batch: Batch, kl_coef: float, step: int) -> dict[str, float]:
        """Those of a step that no loss measures."""
        metrics = {"actor/kl_coef": kl_coef} if kl_coef else {}
        if not self._trains_actor(step):
            gap = batch["old_logprobs"] - batch["sampler_logprobs"]
            gap = gap[batch["mask"]] if "after" in batch else gap
            metrics[self._gap_name(batch)] = gap.abs().mean().item()
        return metrics

    def _sampled_the_policy(self, batch: Batch) -> bool:
        """Whether the sampler's log-probs can stand for the policy's in a KL. Top-p and top-k change them."""
        return not self.rollout.cuts_the_tail and not _has_replays(batch)

    def _gap_name(self, batch: Batch) -> str:
        if _has_replays(batch):
            return "rollout/replay_gap"
        if self.settings.old_policy == "sampler":
            return "rollout/drift_gap"
        return "rollout/truncation_gap" if self.rollout.cuts_the_tail else "rollout/logprob_gap"

    def _trains_actor(self, step: int) -> bool:
        return step > self.settings.critic_warmup

    def with_advantages(self, batch: Batch, kl_coef: float, log: Log = lambda _: None) -> Batch:
        """Adds `advantages`, the `mask` of tokens that count in the losses and, with a critic, `returns`."""
        settings = self.settings
        scored = batch["reward"].isfinite()
        if settings.needs_greedy:
            scored &= batch["greedy_reward"].isfinite()
        if "token_rewards" in batch:
            scored &= batch.sum_responses(batch["token_rewards"]).isfinite()
        mask = ragged.spread(batch, scored)
        if "mask" in batch:
            mask &= batch["mask"]
        estimates = self._estimates(ragged.compact(_rewarding(batch, mask), mask), kl_coef, log)
        columns = {name: ragged.expand(column, mask) for name, column in estimates.items()}
        if settings.mask_truncated:
            mask &= ragged.spread(batch, ~batch["truncated"])
            columns["advantages"].mul_(mask)
        if settings.whiten:
            ragged.whiten_(columns["advantages"], mask)
        return batch.with_per_token(mask=mask, **columns)

    def policy_loss(self, update: Batch, kl_coef: float) -> tuple[Batch, Loss]:
        """What the workers need for one optimizer step of the actor."""
        names = ["mask", "advantages", "sampler_logprobs", *_OF_TEACHERS]
        if self.settings.old_policy == "trainer":  # otherwise the gap is that of the weights being trained
            names.append("old_logprobs")
        names += ["sampler_top_ids", "sampler_top_logprobs"] * (self.settings.loss == "score_centering")
        names += ["ref_logprobs"] if kl_coef else []
        surrogate: Surrogate
        if self.own_loss:  # it may read any column, a callback's too
            batch, surrogate = plugins.as_surrogate(self.own_loss, update)
        else:
            batch, surrogate = update.bare(*names), SURROGATES[self.settings.loss]
        batch, tokens = self._weighted(batch)
        return batch, PolicyLoss(surrogate, self.settings, kl_coef, tokens, self._gap_name(update))

    def as_trained(self, batch: Batch) -> Batch:
        """The batch with the advantages that the loss uses, for the samples that are written out."""
        if "teacher_logprobs" not in batch:
            return batch
        old = batch["old_logprobs" if "old_logprobs" in batch else "sampler_logprobs"]
        return with_teacher(batch, old, self.settings)

    def value_loss(self, update: Batch) -> tuple[Batch, Loss]:
        """What the workers need for one optimizer step of the critic."""
        clip = self.settings.value_clip
        names = ["returns"] if clip is None else ["returns", "values"]
        batch, tokens = self._weighted(update.bare("mask", *names))
        return batch, ValueLoss(clip, tokens)

    def next_kl_coef(self, kl_coef: float, batch: Batch) -> float:
        """The coefficient for the step after the one that gave this batch, from `with_advantages`."""
        if self.settings.kl_target is None or not kl_coef or not batch["mask"].any():
            return kl_coef
        kl = self._kl(batch).numpy()[batch["mask"].numpy()].mean()
        return adapted(kl_coef, float(kl), self.settings.kl_target)

    def _estimates(self, batch: Batch, kl_coef: float, log: Log) -> Columns:
        names = ("advantages", "returns") if self.settings.needs_critic else ("advantages",)
        if not len(batch):
            return {name: torch.zeros(0) for name in names}
        result = self.estimator(self._with_rewards(batch, kl_coef), self.settings, log=log)
        columns = (column.float() for column in (result if isinstance(result, tuple) else [result]))
        estimates = {
            name: ragged.spread(batch, column) if len(column) == len(batch) else column
            for name, column in zip(names, columns, strict=True)
        }
        log(_spreads(batch, **estimates))
        return estimates

    def _with_rewards(self, batch: Batch, kl_coef: float) -> Batch:
        """The batch with all that each token earns as `token_rewards`, and their sum as `reward`."""
        reward = batch["reward"]
        if kl_coef and self.settings.kl_in == "reward":
            token_rewards = self._kl(batch).mul_(-kl_coef)
            total = reward + ragged.total(batch, token_rewards)
        else:
            token_rewards, total = ragged.zeros(len(batch.response_ids)), reward
        if "token_rewards" in batch:
            token_rewards += batch["token_rewards"]
            total = total + ragged.total(batch, batch["token_rewards"])
        token_rewards[batch.response_lengths.cumsum(0) - 1] += reward
        return batch.with_per_token(token_rewards=token_rewards).with_per_response(reward=total)

    def _kl(self, batch: Batch) -> Tensor:
        kl = ragged.zeros(len(batch.response_ids))
        columns = (
            kl,
            batch["sampler_logprobs" if self._sampled_the_policy(batch) else "old_logprobs"],
            batch["ref_logprobs"],
        )
        for piece, sampler, reference in zip(*(each.split(ragged.PIECE) for each in columns), strict=True):
            piece.copy_(KL_ESTIMATORS[self.settings.kl_estimator](sampler - reference))
        return kl

    def _weighted(self, update: Batch) -> tuple[Batch, int]:
        """The batch with the `weight` of each response's tokens, and how many tokens count."""
        lengths = ragged.count(update, update["mask"])
        tokens, responses = max(int(lengths.sum()), 1), max(int(lengths.count_nonzero()), 1)
        divisor = {
            "token": torch.full_like(lengths, tokens),
            "sequence": responses * lengths.clamp(min=1),
            "constant": torch.full_like(lengths, responses * self.rollout.max_response_tokens),
        }[self.settings.average]
        return update.with_per_response(weight=1 / divisor), tokens
