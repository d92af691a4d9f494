"""The scored groups that each step trains on."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial

from models.errors import RunStopped
from rlhf import console
from rlhf.data.prompts import Prompt
from rlhf.episode import Group, episodes_of
from rlhf.job import Job
from rlhf.rewards.model import logits_of
from rlhf.rewards.summary import failure_metrics
from rlhf.rollout.backlog import Backlog
from rlhf.rollout.batching import batch_of
from rlhf.rollout.metrics import is_informative, staleness_metrics, step_metrics
from rlhf.rollout.scheduler import run_segment
from rlhf.runs.samples import sample_rows
from rlhf.runs.step import Step
from rlhf.signals import in_background
from workers.launch import Deployment


class RolloutStream:
    """A step calls `take`, and then trains within `sampling_ahead`. `keeps` may refuse a prompt."""

    def __init__(self, job: Job, workers: Deployment, keeps: Callable[[Prompt], bool]) -> None:
        self._job, self._config, self._workers, self._keeps = job, job.config, workers, keeps
        self._backlog = Backlog(job, keeps)
        if job.agents:
            job.agents.give_up()  # the episodes that were paused when earlier workers were lost

    def take(self, step: Step) -> list[Group]:
        """The step's scored groups. Under dynamic sampling, more rounds replace those with equal rewards."""
        if step.carried and not self._backlog.groups:  # the run has resumed
            self._backlog.restore(step.carried())
            ended = [(group, x) for group in self._backlog.groups for x in group.episodes if x.has_ended]
            self._job.rewards.begin(ended)  # since scores are not stored
        self._workers.engines.usage()  # a validation's does not count
        wanted, retries = self._config.batch.prompts, self._config.algorithm.resample
        kept: list[Group] = []
        for rounds in range(1, retries + 2):
            groups = self._next_groups(step)
            if rounds == 1:  # a fair sample of the data, unlike what dynamic sampling keeps
                step.metrics = step_metrics(self._job, groups) | step.metrics
            if retries:
                groups = [each for each in groups if is_informative(each.episodes)][: wanted - len(kept)]
                step.metrics["rollout/rounds"] = rounds
            kept += groups
            if len(kept) == wanted:
                break
        else:
            console.warn(
                f"after algorithm.resample={retries} further rounds only {len(kept)} of {wanted} prompts "
                "have rewards that differ; the step trains on those"
            )
        if self._config.rollout.lag or self._config.rollout.segments > 1:
            step.metrics |= staleness_metrics(episodes_of(kept), step.number)
        return kept

    @contextmanager
    def sampling_ahead(self, step: Step) -> Iterator[None]:
        """Under `rollout.lag`, the next step's groups are sampled by the time that this block is left.

        That happens beside the block, or before it if the engines share the trainers' devices.
        """
        rollout, fill = self._config.rollout, partial(self._fill, step.number + 1, step.cursor)
        if not rollout.lag or self._backlog.is_ready or not any(map(self._keeps, self._job.prompts)):
            yield
        elif rollout.workers:
            self._deliver_weights(step)
            with in_background(fill) as filling:
                yield
                with step.timed("generate"):
                    filling.result()
        else:
            self._deliver_weights(step)
            with step.timed("generate"):
                fill()
            yield
        step.carried = self._backlog.snapshot()
        step.metrics |= self._flow_metrics(step)

    def _next_groups(self, step: Step) -> list[Group]:
        """The `batch.prompts` oldest groups that have ended, with their rewards."""
        if not self._backlog.is_ready:
            self._deliver_weights(step)
            with step.timed("generate"):
                self._fill(step.number, step.cursor)
        groups, rewards = self._backlog.take(), self._job.rewards
        step.advance(sum(each.rows for each in groups))
        step.tokens += sum(len(each.context) + len(each.ids) for each in episodes_of(groups))
        step.give_up_if_asked()
        # A reward model runs only now, since it needs the trainers' devices.
        scored = [*groups, *(each.greedy for each in groups if each.greedy)]
        with nullcontext() if rewards.absent else step.timed("reward"):
            rewards.finish(scored, partial(logits_of, self._workers))
        try:
            rewards.check(episodes_of(scored), step.number)
        except RunStopped:  # these samples show why
            tokenizer, count = self._job.policy.tokenizer, self._config.run.logged_samples
            step.samples = sample_rows(batch_of(groups), tokenizer, count)
            raise
        if not rewards.absent:
            failures = failure_metrics(episodes_of(scored))
            step.metrics |= {name: step.metrics.get(name, 0) + count for name, count in failures.items()}
        return groups

    def _deliver_weights(self, step: Step) -> None:
        step.give_up_if_asked()
        with step.timed("sync"):
            self._workers.weights.deliver()

    def _fill(self, step: int, cursor: int) -> None:
        """Run segments until this step has its groups. It calls only the engines, which must have weights."""
        engines, tokens = self._workers.engines, self._config.rollout.segment_tokens
        while not self._backlog.is_ready:
            self._backlog.admit(step, cursor)
            run_segment(self._job, engines, self._backlog.groups, tokens)

    def _flow_metrics(self, step: Step) -> dict[str, float]:
        """How busy each side was, and how many samples wait."""
        rollout, (decode_steps, decoding_s) = self._config.rollout, self._workers.engines.usage()
        metrics = {"rollout/decode_steps": decode_steps, "perf/engines_idle_s": step.seconds - decoding_s}
        metrics["perf/trainers_idle_s"] = step.seconds - step.seconds_in("forward_", "train_")
        if rollout.workers:
            metrics["perf/sync_mib"] = self._workers.weights.sent_bytes / 2**20
        if rollout.lag or rollout.segments > 1:
            carried = episodes_of(self._backlog.groups)
            metrics["rollout/carried"] = len(carried)
            metrics["rollout/unfinished"] = sum(not each.has_ended for each in carried)
        return metrics
