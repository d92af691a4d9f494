"""From prompts to scored groups, for training, validation and `rlhf eval` alike."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from models.errors import RunStopped, UserError
from rlhf import console
from rlhf.algorithms.algorithm import informative
from rlhf.data.prompts import Prompt
from rlhf.job import Job
from rlhf.plugins.runner import Failure
from rlhf.rewards.contracts import Conversation
from rlhf.rewards.scores import Scores
from rlhf.rewards.scoring import Grading
from rlhf.rewards.summary import failure_metrics, reward_metrics, source_metrics, validation_metrics
from rlhf.rollout.backlog import Backlog
from rlhf.rollout.episode import Episode, Group, batch_of
from rlhf.rollout.metrics import agent_metrics, response_metrics, staleness_metrics
from rlhf.rollout.rounds import grade, play_round
from rlhf.runs.callbacks import Callbacks
from rlhf.runs.samples import sample_rows
from rlhf.runs.step import Step
from rlhf.signals import in_background
from workers.batch import Batch
from workers.launch import Deployment
from workers.rollout.response import seed_of
from workers.spec import Sampling


class RolloutStream:
    def __init__(self, job: Job, workers: Deployment, callbacks: Callbacks | None = None) -> None:
        self._job, self._config, self._workers = job, job.config, workers
        self._rewards = job.rewards
        self._callbacks = callbacks = callbacks or Callbacks()
        self._backlog, self._grading = Backlog(job, callbacks.keeps), Grading(self._rewards)
        self._has_begun = False
        self._episodes: dict[int, Episode] = {}  # of the latest batch, by its column `episode`
        self._failures: dict[int, Failure | None] = {}  # likewise
        if job.agents:
            job.agents.give_up()  # the episodes that were paused when earlier workers were lost

    @contextmanager
    def take(self, step: Step) -> Iterator[tuple[list[Prompt], Batch]]:
        """The step's prompts, and their samples with `reward`, `raw_reward` and what the algorithm needs.

        Under `rollout.lag`, the next step's samples are drawn by the time that the block is left.
        """
        if step.carried and not self._has_begun:
            self._restore(step.carried())
        self._has_begun = True
        self._workers.engines.usage()  # a validation's does not count
        prompts, batch = self._informative_groups(step)
        step.metrics = self._without_absent_rewards(step.metrics)
        if len(batch):
            prompts, batch = self._callbacks.on_batch(step, prompts, batch)
        with self._looking_ahead(step):
            yield prompts, batch
        step.carried = self._backlog.snapshot()
        step.metrics |= self._flow_metrics(step, batch)

    def evaluate(self, prompts: Sequence[Prompt], step: int) -> tuple[Batch, Scores, dict[str, float]]:
        """Sample and score these prompts as `val.*` says. Also returns the `val/` metrics."""
        sampling, grading = self._job.val_sampling, Grading(self._rewards)
        groups = self._groups(prompts, sampling, step, ("validation", step))
        _expect(grading, groups)
        for ended in self._play_to_the_end(groups):
            grade(grading, ended)
        (batch,), scores = self._scored([groups], grading)
        if scores.first_error:
            failed = int(scores.failed.sum())
            console.warn(f"{failed} validation samples failed. The first: {scores.first_error}")
        for group, prompt in enumerate(prompts[: self._config.val.shown]):
            row, text = group * sampling.samples, prompt.text
            if self._job.agents:  # whose first call may hold more than the row's prompt
                text = self._job.policy.tokenizer.decode(batch.prompts()[group])
            console.say(f"  {scores.reward[row]:6.2f}  {text[-200:]!r} -> {scores.texts[row]!r}", "dim")
        of_agent = {f"val/{name}": value for name, value in agent_metrics(self._of(batch), batch).items()}
        return batch, scores, validation_metrics(prompts, batch.group, scores) | of_agent

    def validate(self, step: int) -> dict[str, float]:
        prompts = list(self._job.val_prompts or ())
        metrics: dict[str, float] = {}
        if not self._rewards.absent or self._config.val.shown or self._job.agents:
            _, scores, metrics = self.evaluate(prompts, step)
            settings = self._config.reward  # `lowest` too is made from the samples that were scored
            unknown = scores.outages if isinstance(settings.on_failure, float) else scores.failed
            if unknown.float().mean() > settings.max_failed:
                metrics.pop("val/reward", None)  # or `run.keep_best` would go by a few rows
        if self._config.teacher.path:
            metrics["val/teacher_kl"] = self._teacher_kl(prompts, step)
        return self._without_absent_rewards(metrics)

    def _teacher_kl(self, prompts: Sequence[Prompt], step: int) -> float:
        """A mean log-ratio is a KL only over the policy's own samples, so these are never greedy or cut.

        Every validation has the same seeds, so that two steps differ by their weights rather than by luck.
        """
        temperature = self._config.rollout.temperature
        sampling = replace(self._job.val_sampling, temperature=temperature, top_p=1.0)
        groups = self._groups(prompts, sampling, step, ("teacher",))
        for _ in self._play_to_the_end(groups):
            pass
        batch = batch_of(groups)
        forward = partial(self._workers.trainers.forward, batch=batch, temperature=temperature)
        own, teachers = (forward(role).result()["logprobs"] for role in ("actor", "teacher"))
        return float((own - teachers)[batch.per_token.get("mask", ...)].mean())

    def _without_absent_rewards(self, metrics: dict[str, float]) -> dict[str, float]:
        if not self._rewards.absent:
            return metrics
        return {
            name: x
            for name, x in metrics.items()
            if not re.search(r"(^|/)(reward|pass@|failed$|outages$)", name)
        }

    def generate(self, prompts: Sequence[Prompt], step: int) -> Batch:
        """The samples that this step would draw for these prompts, unscored."""
        groups = self._groups(prompts, self._job.sampling, step, (step, 0))
        for _ in self._play_to_the_end(groups):
            pass
        return self._numbered_batch(groups)

    def conversations(self, batch: Batch) -> dict[int, Conversation]:
        """By row, if the batch holds an agent's latest episodes."""
        episodes = self._of(batch) if self._job.agents and "episode" in batch else []
        return {row: each.played.conversation for row, each in enumerate(episodes) if each.played}

    def rows(self, prompts: Sequence[Prompt], batch: Batch, count: int) -> list[dict[str, Any]]:
        """The batch's first samples, as the run folder keeps them."""
        versions, tokenizer = [each.versions for each in self._of(batch)], self._job.policy.tokenizer
        failures = [self._failures.get(number) for number in batch["episode"].tolist()]
        return sample_rows(prompts, batch, tokenizer, count, versions, failures, self.conversations(batch))

    def report(self, step: Step, prompts: Sequence[Prompt], batch: Batch, scores: Scores) -> None:
        """Give a step of a user's own loop the metrics and the samples of a batch that it has scored."""
        batch = batch.with_per_response(unshaped_reward=scores.unshaped, raw_reward=scores.reward)
        if "episode" in batch and self._episodes.keys() >= set(batch["episode"].tolist()):
            self._failures = dict(zip(batch["episode"].tolist(), scores.failures, strict=True))
            step.metrics |= self._without_absent_rewards(self._metrics(prompts, batch, scores))
            step.samples = self.rows(prompts, batch, self._config.run.logged_samples)

    def _metrics(self, prompts: Sequence[Prompt], batch: Batch, scores: Scores) -> dict[str, float]:
        metrics = reward_metrics(scores) | response_metrics(batch) | agent_metrics(self._of(batch), batch)
        is_mixed = len(self._job.prompts.sources) > 1
        return metrics | (source_metrics(prompts, batch.group, scores) if is_mixed else {})

    def classify(self, sequences: Batch) -> Tensor:
        """The reward model's logits, as (sequences, labels)."""
        outputs = self._workers.trainers.forward("reward", sequences).result()
        return outputs["logits"] if "logits" in outputs else outputs["scores"][:, None]

    def _informative_groups(self, step: Step) -> tuple[list[Prompt], Batch]:
        """Under dynamic sampling, further groups replace those whose rewards are all equal."""
        wanted, retries = self._config.batch.prompts, self._config.algorithm.resample
        self._episodes, self._failures = {}, {}
        kept: list[Prompt] = []
        batches = []
        for attempt in range(1 + retries):
            prompts, batch = self._next_groups(step, attempt)
            if retries:
                chosen = informative(batch).nonzero()[: wanted - len(kept), 0]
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
        return kept, self._normalised(Batch.concatenate(batches))

    def _next_groups(self, step: Step, attempt: int) -> tuple[list[Prompt], Batch]:
        """The `batch.prompts` oldest groups that have ended, with their rewards."""
        if not self._backlog.is_ready:
            with step.timed("sync"):
                self._workers.weights.deliver()
            with step.timed("generate"):
                self._fill(step.number, step.cursor)
        taken, rows = self._backlog.take()
        step.advance(rows)
        with step.timed("reward"):  # a reward model runs only now, since it needs the trainers' devices
            (batch, *greedy), of_all = self._scored(taken, self._grading)
        scores, prompts = of_all[: len(batch)], [group.prompt for group in taken[0]]
        try:
            self._rewards.check(of_all, step.number)
        except RunStopped:  # these samples show why
            batch = batch.with_per_response(raw_reward=scores.reward)
            step.samples = self.rows(prompts, batch, self._config.run.logged_samples)
            raise

        batch = batch.with_per_response(reward=scores.reward, unshaped_reward=scores.unshaped)
        if greedy:
            batch = batch.with_per_response(greedy_reward=of_all.reward[len(batch) :][batch.group])
        step.count_tokens(batch)
        failures = {name: step.metrics.get(name, 0) + n for name, n in failure_metrics(of_all).items()}
        if attempt == 0:  # a fair sample of the data, unlike what dynamic sampling keeps
            step.metrics |= self._metrics(prompts, batch, scores)
        step.metrics |= failures
        return prompts, batch

    def _fill(self, step: int, cursor: int) -> None:
        """Run rounds until this step has its groups. It calls the engines alone, which must have weights."""
        engines, tokens = self._workers.engines, self._config.rollout.segment_tokens
        while not self._backlog.is_ready:
            _expect(self._grading, self._backlog.admit(step, cursor))
            for ended in play_round(self._job, engines, self._backlog.groups, tokens):
                grade(self._grading, ended)

    @contextmanager
    def _looking_ahead(self, step: Step) -> Iterator[None]:
        """The next step's rounds run beside the block, or before it if the engines share the devices."""
        rollout, fill = self._config.rollout, partial(self._fill, step.number + 1, step.cursor)
        if not rollout.lag or self._backlog.is_ready or not self._callbacks.keeps_any(self._job.prompts):
            yield
            return
        with step.timed("sync"):
            self._workers.weights.deliver()
        if not rollout.workers:
            with step.timed("generate"):
                fill()
            yield
            return
        with in_background(fill) as filling:
            yield
            with step.timed("generate"):
                filling.result()

    def _restore(self, snapshot: bytes) -> None:
        """Rewards are not stored, so the samples that have ended are scored again."""
        self._backlog.restore(snapshot)
        _expect(self._grading, groups := self._backlog.groups)
        places = [(group, at) for group in groups for at, each in enumerate(group.episodes) if each.has_ended]
        grade(self._grading, places)

    def _groups(
        self, prompts: Sequence[Prompt], sampling: Sampling, step: int, occasion: tuple
    ) -> list[Group]:
        """Their samples depend on the run's seed, the occasion and each prompt's place alone."""
        seeds = (seed_of(self._config.run.seed, *occasion, place) for place in range(len(prompts)))
        return [Group(prompt, sampling, seed, step) for prompt, seed in zip(prompts, seeds, strict=True)]

    def _play_to_the_end(self, groups: Sequence[Group]) -> Iterator[list[tuple[Group, int]]]:
        self._workers.weights.deliver()
        self._episodes, self._failures = {}, {}
        tokens = self._config.rollout.max_response_tokens
        return play_round(self._job, self._workers.engines, groups, tokens)

    def _scored(self, kinds: Sequence[Sequence[Group]], grading: Grading) -> tuple[list[Batch], Scores]:
        """A batch for each kind of group, and the scores of all their samples in that order."""
        batches = [self._numbered_batch(groups) for groups in kinds]
        numbers = [number for batch in batches for number in batch["episode"].tolist()]
        scores = grading.finish(numbers, torch.cat([batch["truncated"] for batch in batches]), self.classify)
        self._failures |= zip(numbers, scores.failures, strict=True)
        return batches, scores

    def _numbered_batch(self, groups: Sequence[Group]) -> Batch:
        episodes = {
            number: each
            for group in groups
            for number, each in zip(group.numbers, group.episodes, strict=True)
        }
        self._episodes |= episodes
        return batch_of(groups).with_per_response(episode=torch.tensor([*episodes]))

    def _of(self, batch: Batch) -> list[Episode]:
        numbers = batch["episode"].tolist()
        if not self._episodes.keys() >= set(numbers):
            raise UserError("an agent's batch can only be scored before the next one is generated")
        return [self._episodes[number] for number in numbers]

    def _flow_metrics(self, step: Step, batch: Batch) -> dict[str, float]:
        """How busy each side was, and how old the samples are."""
        rollout, (decode_steps, decoding_s) = self._config.rollout, self._workers.engines.usage()
        metrics = {"rollout/decode_steps": decode_steps, "perf/engines_idle_s": step.seconds - decoding_s}
        metrics["perf/trainers_idle_s"] = step.seconds - step.seconds_in("forward_", "train_")
        if rollout.workers:
            metrics["perf/sync_mib"] = self._workers.weights.sent_bytes / 2**20
        if rollout.lag or rollout.segments > 1:
            carried = self._backlog.groups
            metrics["rollout/carried"] = sum(len(group.episodes) for group in carried)
            metrics["rollout/unfinished"] = sum(len(group.unfinished) for group in carried)
            metrics |= staleness_metrics(self._of(batch), step.number)
        return metrics

    def _normalised(self, batch: Batch) -> Batch:
        """The batch with `reward.normalise` applied, and the rewards from before that as `raw_reward`."""
        batch = batch.with_per_response(raw_reward=batch["reward"])
        if "greedy_reward" not in batch:
            return batch.with_per_response(reward=self._rewards.normalised(batch["reward"]))
        # Greedy rewards are a baseline for the others, so they are normalised along with them.
        both = self._rewards.normalised(torch.cat([batch["reward"], batch["greedy_reward"]]))
        return batch.with_per_response(reward=both[: len(batch)], greedy_reward=both[len(batch) :])


def _expect(grading: Grading, groups: Sequence[Group]) -> None:
    for group in groups:
        grading.expect(group.prompt, group.numbers, group.step)
