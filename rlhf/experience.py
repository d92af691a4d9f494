"""A step's scored samples, drawn in several rounds under dynamic sampling."""

from dataclasses import replace

import torch

from rlhf import console
from rlhf.algorithms.algorithm import Algorithm
from rlhf.data.prompts import Prompt
from rlhf.rewards.scoring import Rewards, Scores
from rlhf.rewards.summary import reward_metrics
from rlhf.runs.step import Step
from rlhf.task import Task
from workers.batch import Batch
from workers.group import WorkerGroup


class Collector:
    def __init__(self, task: Task, rewards: Rewards, algorithm: Algorithm) -> None:
        self._task, self._rewards, self._algorithm = task, rewards, algorithm

    def collect(self, workers: WorkerGroup, step: Step) -> tuple[list[Prompt], Batch]:
        """The batch's prompts, and the batch with `reward`, `raw_reward` and what the algorithm needs."""
        wanted, retries = self._task.config.batch.prompts, self._algorithm.settings.resample
        kept: list[Prompt] = []
        batches = []
        for attempt in range(1 + retries):
            prompts, batch = self._round(workers, step, attempt)
            if retries:
                chosen = self._algorithm.informative(batch).nonzero()[: wanted - len(kept), 0]
                prompts = [prompts[index] for index in chosen]
                batch = batch.select(torch.isin(batch.group, chosen).nonzero()[:, 0])
                step.metrics["rollout/rounds"] = attempt + 1
            kept += prompts
            batches.append(batch)
            if len(kept) == wanted:
                break
        else:
            console.warn(
                f"after algorithm.resample={retries} further rounds only {len(kept)} of {wanted} prompts "
                "have rewards that differ; the step trains on those"
            )
        batch = Batch.concatenate(batches)
        # Greedy rewards are a baseline for the others, so they are normalised along with them.
        names = [name for name in ("reward", "greedy_reward") if name in batch]
        normalised = self._rewards.normalised(torch.cat([batch[name] for name in names])).view(
            len(names), len(batch)
        )
        return kept, batch.with_per_response(
            raw_reward=batch["reward"], **dict(zip(names, normalised, strict=True))
        )

    def _round(self, workers: WorkerGroup, step: Step, attempt: int) -> tuple[list[Prompt], Batch]:
        task, config = self._task, self._task.config
        prompts = task.prompts.take(step.advance(config.batch.prompts), config.batch.prompts, config.run.seed)
        with step.timed("generate"):
            batch = task.generate(workers, prompts, task.sampling, step.number, attempt)
        scores = self._score(workers, step, prompts, batch)
        batch = batch.with_per_response(reward=scores.reward, unshaped_reward=scores.unshaped)
        step.tokens += int(batch.prompt_lengths[batch.group].sum()) + len(batch.response_ids)
        if attempt == 0:  # like later rounds a fair sample, unlike what is kept of them
            step.metrics = reward_metrics(scores) | step.metrics
            step.metrics["response/mean_tokens"] = len(batch.response_ids) / len(batch)
            step.metrics["response/truncated"] = batch["truncated"].float().mean().item()
            step.metrics["reward/equal_groups"] = self._equal_groups(batch)
        if self._algorithm.settings.needs_greedy:
            with step.timed("generate"):
                greedy = task.generate(workers, prompts, replace(task.sampling, samples=1, temperature=0))
            baseline = self._score(workers, step, prompts, greedy).reward
            batch = batch.with_per_response(greedy_reward=baseline[batch.group])
        return prompts, batch

    def _equal_groups(self, batch: Batch) -> float:
        if self._task.sampling.samples > 1:
            return 1 - self._algorithm.informative(batch).float().mean().item()
        rewards = batch["unshaped_reward"]  # lone samples are only compared across the step
        return float(len(rewards[rewards.isfinite()].unique()) < 2)

    def _score(self, workers: WorkerGroup, step: Step, prompts: list[Prompt], batch: Batch) -> Scores:
        with step.timed("reward"):
            scores = self._task.score(workers, self._rewards, prompts, batch, step.number)
        step.metrics["reward/failed"] = step.metrics.get("reward/failed", 0) + int(scores.failed.sum())
        self._rewards.check(scores, step.number)
        return scores
