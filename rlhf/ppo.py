"""The RL loop of PPO and its relatives."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from rlhf import console
from rlhf.algorithms.algorithm import Algorithm
from rlhf.config.objects import with_objects
from rlhf.config.schemas import Config
from rlhf.job import Job
from rlhf.rollout.stream import RolloutStream
from rlhf.rollout.trial import try_rewards
from rlhf.runs.checkpoints import newest_of
from rlhf.runs.identity import with_earlier_defaults
from rlhf.runs.method import Method, Steps
from rlhf.runs.step import Progress, Step
from rlhf.session import run_to_end
from workers.batch import Batch
from workers.launch import Deployment
from workers.training.group import TrainerGroup


def train(
    config: Config, *, reward: Any = None, data: Any = None, val: Any = None, callbacks: Sequence[Any] = ()
) -> Path:
    """Run PPO, or the relative that `config.algorithm` describes, to its end. Returns the run folder.

    `reward` is a function or a list of them. `data` and `val` are lists of rows, or `datasets.Dataset`s.
    """
    return run_to_end(PPO(with_objects(config, reward, data, val, callbacks)))


class PPO(Method):
    config: Config

    def __init__(self, config: Config) -> None:
        if checkpoint := newest_of(config.run.dir):
            config = with_earlier_defaults(config, checkpoint.identity)
        self.algorithm = Algorithm.of(config)
        self.job = job = Job.of(config)
        super().__init__(config, job.policy, job.spec, job.prompts, job.val_prompts, config.batch.prompts)

    def loop(self, workers: Deployment, steps: Steps) -> None:
        trainers, weights = workers.trainers, workers.weights
        rollouts = RolloutStream(self.job, workers, self.callbacks)

        for step in steps(rollouts.validate):
            with rollouts.take(step) as (prompts, batch):  # with rollout.lag, the engines go on meanwhile
                if len(batch):  # dynamic sampling may have found nothing to learn from
                    batch = self._with_model_outputs(
                        trainers, self.algorithm.begin_step(prompts, batch), step
                    )
                    with step.timed("advantages"):
                        batch = self.algorithm.with_advantages(batch, self._kl_coef(step))
                    self._update(trainers, batch, step)
            weights.publish(step.number)
            step.samples = rollouts.rows(
                prompts, self.algorithm.as_trained(batch), self.config.run.logged_samples
            )
        if not self.callbacks.keeps_any(self.job.prompts):
            console.say("keep_prompt leaves no prompt to train on, so the run ends")

    def _with_model_outputs(self, trainers: TrainerGroup, batch: Batch, step: Step) -> Batch:
        """The batch with the columns that the algorithm needs of the models."""
        for need in self.algorithm.needs(batch, self.config.batch, step.number):
            with (
                step.timed(f"forward_{need.role}"),
                console.progress(f"Running the {need.role}", trainers.share_done),
            ):
                call = trainers.forward(need.role, batch, self.config.rollout.temperature, only=need.output)
                batch = batch.with_per_token(**{need.column: call.result()[need.output]})
        return batch

    def _update(self, trainers: TrainerGroup, batch: Batch, step: Step) -> None:
        """One optimizer step for each mini-batch and each role that learns from it."""
        algorithm, kl_coef, temperature = self.algorithm, self._kl_coef(step), self.config.rollout.temperature
        updates = algorithm.updates(batch, self.config.batch, step.number)
        with console.progress("Training", lambda: (len(step.applied) + trainers.share_done()) / updates):
            for mini_batch in algorithm.mini_batches(batch, self.config.batch):
                for role, inputs, loss in algorithm.losses(mini_batch, kl_coef, step.number):
                    step.train(
                        trainers,
                        role,
                        inputs,
                        loss,
                        getattr(self.config, role).rate(step.number),
                        temperature,
                    )
        step.metrics |= algorithm.metrics(batch, kl_coef, step.number)
        if kl_coef:
            step.kl_scale *= algorithm.next_kl_coef(kl_coef, batch) / kl_coef

    def _kl_coef(self, step: Step) -> float:
        return self.config.algorithm.kl_coef * step.kl_scale

    def score_of(self, validation: dict[str, float]) -> float | None:
        return -validation["val/teacher_kl"] if self.config.only_distills else validation.get("val/reward")

    def resume_at(self, progress: Progress) -> None:
        super().resume_at(progress)
        self.job.rewards.steps = self.steps

    def is_finished(self, progress: Progress) -> bool:
        return super().is_finished(progress) or not self.callbacks.keeps_any(self.job.prompts)

    @contextmanager
    def running(self, logs: Path) -> Iterator[None]:
        with self.job.running(logs, self.steps):
            try_rewards(self.job)
            yield
