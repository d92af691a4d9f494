"""The workers of a config, for a loop of your own."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor

from models.errors import UserError
from models.files import storage
from rlhf.config.objects import with_objects
from rlhf.config.schemas import Config
from rlhf.data.prompts import Prompt
from rlhf.episode import Episode
from rlhf.job import Job
from rlhf.rewards.model import logits_of
from rlhf.rewards.scoring import groups_of
from rlhf.rewards.summary import scores_of
from rlhf.rollout.batching import batch_of
from rlhf.rollout.evaluation import generate, validate
from rlhf.rollout.metrics import step_metrics
from rlhf.rollout.stream import RolloutStream
from rlhf.runs import files
from rlhf.runs.callbacks import Callbacks, as_numbers, with_token_rewards
from rlhf.runs.folder import RunFolder
from rlhf.runs.run import Run
from rlhf.runs.samples import sample_rows
from rlhf.runs.step import Progress, Step
from rlhf.runs.trainers import Trainers
from rlhf.session import new_workers, open_run, require_runnable, session
from workers.batch import Batch, Loss
from workers.spec import Update


class Workers:
    """Entering starts them. They hold `actor` and, as the settings need, `reference`, `critic`, `teacher`."""

    def __init__(
        self,
        config: Config,
        *,
        reward: Any = None,
        data: Any = None,
        val: Any = None,
        callbacks: Sequence[Any] = (),
    ) -> None:
        """The keywords are those of `rlhf.train`."""
        self._job = Job.of(with_objects(config, reward, data, val, callbacks))
        self._config = config = self._job.config
        self._callbacks, self._folder = Callbacks(config), RunFolder(config.run)
        self.tokenizer = self._job.policy.tokenizer
        self.folder = self._folder.home
        self._present: Step | None = None  # within `steps`
        self._start = Progress()  # where `steps` has resumed
        self._is_used = False
        self._sampling_ahead = ExitStack()  # from a step's `rollout` to its end
        self._first_row: int | None = None  # of the present step, until it calls `rollout`

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            stack.enter_context(session(self._job, self._folder, command=False))
            self._workers = workers = stack.enter_context(new_workers(self._job, self._folder, command=False))
            self._stack = stack.pop_all()
        self._trainers, self._weights = workers.trainers, workers.weights
        self._rollouts = RolloutStream(self._job, workers, self._callbacks.keeps)
        return self

    def __exit__(self, *error: Any) -> None:
        self._stack.__exit__(*error)

    def steps(self) -> Iterator[int]:
        """The numbers of the steps that the run has left, after it has resumed from `run.dir`.

        Each is validated, logged and saved as under `rlhf.train`. Leaving the `with` block exports the model.
        """
        if self._is_used:
            raise UserError("call workers.steps() once, before anything generates or trains")
        require_runnable(self._job)
        self._is_used = True
        run = Run(self._job, self._callbacks, open_run(self._job, self._folder), self._workers)
        self._start = run.start
        self._stack.enter_context(run.running())
        self._stack.enter_context(self._sampling_ahead)
        numbers = self._numbers(run.steps(partial(validate, self._job, self._workers)))
        self._stack.push(partial(self._end_a_broken_loop, run, numbers))
        return numbers

    def _numbers(self, steps: Iterator[Step]) -> Iterator[int]:
        for step in steps:
            self._present, self._first_row = step, step.advance(self._config.batch.prompts)
            yield step.number
            self._present = None
            self._sampling_ahead.close()
            for role in self._trainers.with_gradients:
                raise UserError(
                    f"step {step.number} has ended with gradients of the {role} that no optim_step has "
                    "applied. A checkpoint cannot hold those, so call optim_step within the step"
                )
            self._weights.publish(step.number)

    def _end_a_broken_loop(self, run: Run, numbers: Iterator[int], error: Any, *_: Any) -> None:
        """After a `break`, that step is the last."""
        if self._present and not error:
            run.is_cut_short = True
            next(numbers, None)

    @property
    def _step(self) -> Step:
        """Outside `steps`, what it measures is dropped."""
        return self._present or Step(Progress())

    def log(self, metrics: Mapping[str, Any]) -> None:
        """Add these numbers to the present step's metrics."""
        if not self._present:
            raise UserError("workers.log belongs inside `for step in workers.steps()`")
        self._present.metrics |= as_numbers(metrics)

    def rollout(self) -> Batch:
        """The present step's samples with their rewards, as `rlhf.train` would train on them."""
        step = self._present
        if not step or self._first_row is None:
            raise UserError("call workers.rollout() once for each step, inside `for step in workers.steps()`")
        step.cursor, self._first_row = self._first_row, None  # the stream counts the rows that it uses
        batch = batch_of(self._rollouts.take(step), self._job.rewards.normalised)
        batch = self._callbacks.on_batch(step, with_token_rewards(batch))
        step.samples = sample_rows(batch, self.tokenizer, self._config.run.logged_samples)
        self._sampling_ahead.enter_context(self._rollouts.sampling_ahead(step))
        return batch

    def prompts(self, step: int) -> list[Prompt]:
        """`batch.prompts` rows of `data.train`, in the seed's order. Steps count from 1."""
        count, start = self._config.batch.prompts, self._start
        cursor = max(start.cursor + (step - 1 - start.step) * count, 0)
        return self._job.prompts.take(cursor, count, self._config.run.seed)

    def generate(self, prompts: Sequence[Prompt], step: int) -> Batch:
        """Samples from the actor's current weights. The same `step` gives the same random numbers."""
        reason = "workers.generate samples the given prompts to their end. Use workers.rollout()"
        if self._config.rollout.lag or self._config.rollout.segments > 1:
            raise UserError(f"rollout.segments and rollout.lag would have no effect: {reason}")
        self._callbacks.refuse_rollout_hooks(reason)
        self._is_used = True
        with self._step.timed("generate"):
            batch = batch_of(generate(self._job, self._workers, prompts, step))
        self._step.count_tokens(batch)
        return batch

    def score(self, prompts: Sequence[Prompt], batch: Batch, step: int) -> Tensor:
        """A reward for each response; NaN where it has none."""
        if self._config.rollout.lag:
            raise UserError(
                "under rollout.lag the rewards are busy with the next step. Use workers.rollout()"
            )
        rewards, episodes = self._job.rewards, _episodes_to_score(prompts, batch)
        groups = groups_of(episodes, batch.group.tolist(), step)
        with self._step.timed("reward"):
            rewards.score(groups, partial(logits_of, self._workers))
        rewards.check(episodes, step)
        reward = torch.tensor([each.reward for each in scores_of(episodes)])
        if self._present and batch.episodes and all(batch.episodes):
            for own, scored in zip(batch.episodes, episodes, strict=True):
                own.text, own.score = scored.text, scored.score
            self._present.metrics |= step_metrics(self._job, groups)
            batch = batch.with_per_response(raw_reward=reward)
            self._present.samples = sample_rows(batch, self.tokenizer, self._config.run.logged_samples)
        return rewards.normalised(reward)

    def forward(self, role: str, batch: Batch, top_k: int = 0) -> dict[str, Tensor]:
        """`logprobs` and `entropy` for each response token, or a critic's `values`.

        A column `NAME_top_ids` adds `logprobs_at_NAME_top_ids`, and `top_k` adds the model's own `top_ids`
        and `top_logprobs`. All of those are (tokens, k).
        """
        temperature = self._config.rollout.temperature
        return self._trainers.forward(self._held(role), batch, temperature, top_k=top_k).result()

    def forward_backward(self, role: str, batch: Batch, loss: Loss) -> dict[str, float]:
        """Add the gradient of `loss(outputs, micro_batch)`, summed over the batch, to the role's gradient.

        Returns the loss's metrics. If the loss raises, the role's gradient so far is dropped.
        """
        self._is_used, trainers = True, Trainers(self._trainers, self._step, self._config.rollout.temperature)
        return trainers.forward_backward(self._held(role, trained=True), batch, loss)

    def optim_step(self, role: str, lr: float) -> Update:
        """Clip and apply the role's gradient, which then starts again from zero."""
        if self._held(role, trained=True) not in self._trainers.with_gradients:
            raise UserError(f"the {role} has no gradient to apply: call forward_backward before optim_step")
        return Trainers(self._trainers, self._step).optim_step(self._to_change(role), lr)

    def train(self, role: str, batch: Batch, loss: Loss, lr: float) -> Update:
        """`forward_backward` and then `optim_step`."""
        self.forward_backward(role, batch, loss)
        return self.optim_step(role, lr)

    def save(self, role: str, folder: str | Path) -> None:
        """A role's weights and optimizer state, into a new folder. Any layout can load them."""
        with files.publishing(files.vacant(folder, "folder")) as unfinished:
            index = self._trainers.begin_save(self._held(role, trained=True), unfinished).result()
            self._trainers.saves_are_done(patient=True).result()
            storage.write_files(unfinished, index)

    def load(self, role: str, folder: str | Path) -> None:
        if not (path := storage.path_of(folder, "folder")).is_dir():
            raise UserError(f"there is no folder {folder}")
        self._trainers.load(self._to_change(role), path).result()

    def export(self, folder: str | Path) -> None:
        """The actor in Hugging Face format, into a new folder."""
        description = self._job.policy.description(self._trainers.dtype)
        with files.publishing(files.vacant(folder, "folder")) as unfinished:
            self._trainers.export("actor", description, unfinished).result()

    def _to_change(self, role: str) -> str:
        self._is_used = True
        if role == "actor":
            self._weights.publish(self._present.number if self._present else self._weights.version + 1)
        return self._held(role, trained=True)

    def _held(self, role: str, trained: bool = False) -> str:
        roles = [name for name, each in self._job.spec.roles.items() if each.optimizer or not trained]
        if role not in roles:
            raise UserError(
                f"the workers {'train' if trained else 'hold'} {', '.join(roles)}, not {role!r}. A reference "
                "comes with algorithm.kl_coef above 0, and a critic with algorithm=ppo"
            )
        return role


def _episodes_to_score(prompts: Sequence[Prompt], batch: Batch) -> list[Episode]:
    """New episodes with the batch's own prompts and tokens, since a user may have made or edited it."""
    episodes, responses = [], batch.split(batch.response_ids)
    for row, (group, truncated) in enumerate(
        zip(batch.group.tolist(), batch["truncated"].tolist(), strict=True)
    ):
        base = (batch.episodes and batch.episodes[row]) or Episode(prompts[group], has_ended=True)
        ids = responses[row].numpy() if base.messages is None else base.ids
        episodes.append(replace(base, prompt=prompts[group], ids=ids, truncated=bool(truncated), text=""))
    return episodes
