"""The RL loop of PPO and its relatives."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from rlhf import console
from rlhf.algorithms.algorithm import Algorithm
from rlhf.config.objects import with_objects
from rlhf.config.schemas import Config
from rlhf.job import Job
from rlhf.rollout.batching import batch_of
from rlhf.rollout.evaluation import validate
from rlhf.rollout.stream import RolloutStream
from rlhf.rollout.trial import try_rewards
from rlhf.runs.callbacks import Callbacks
from rlhf.runs.run import Run
from rlhf.runs.samples import sample_rows
from rlhf.runs.step import Step
from rlhf.runs.trainers import Trainers
from rlhf.session import as_begun, run_to_end
from workers.batch import Batch
from workers.launch import Deployment


def train(
    config: Config, *, reward: Any = None, data: Any = None, val: Any = None, callbacks: Sequence[Any] = ()
) -> Path:
    """Run PPO, or the relative that `config.algorithm` describes, to its end. Returns the run folder.

    `reward` is a function or a list of them. `data` and `val` are lists of rows, or `datasets.Dataset`s.
    """
    config = as_begun(with_objects(config, reward, data, val, callbacks))
    algorithm, job = Algorithm.of(config), Job.of(config)
    return run_to_end(job, Callbacks(config), partial(loop, job, algorithm), trial=partial(try_rewards, job))


def loop(job: Job, algorithm: Algorithm, run: Run, workers: Deployment) -> None:
    job.rewards.steps = run.length
    rollouts = RolloutStream(job, workers, run.callbacks.keeps)
    for step in run.steps(partial(validate, job, workers)):
        groups = rollouts.take(step)
        prompts, batch = [group.prompt for group in groups], batch_of(groups)
        if len(batch):  # dynamic sampling may have found nothing to learn from
            prompts, batch = run.callbacks.on_batch(step, prompts, batch)
        with rollouts.sampling_ahead(step, batch):
            if len(batch):
                trainers = Trainers(workers.trainers, step, job.sampling.temperature)
                batch = learn(job, algorithm, trainers, step, algorithm.begin_step(prompts, batch))
        workers.weights.publish(step.number)
        step.samples = sample_rows(
            algorithm.as_trained(batch), job.policy.tokenizer, job.config.run.logged_samples
        )


def learn(job: Job, algorithm: Algorithm, trainers: Trainers, step: Step, batch: Batch) -> Batch:
    """Train on a step's scored samples. Returns them with the models' outputs and the advantages."""
    sizes, kl_coef = job.config.batch, job.config.algorithm.kl_coef * step.kl_scale
    for column, role, output in algorithm.needs(batch, sizes, step.number):
        batch = batch.with_per_token(**{column: trainers.forward(role, batch, output)})
    with step.timed("advantages"):
        batch = algorithm.with_advantages(batch, kl_coef)
    with console.progress("Training", trainers.share_done):
        for mini_batch in algorithm.mini_batches(batch, sizes):
            for role, inputs, loss in algorithm.losses(mini_batch, kl_coef, step.number):
                trainers.forward_backward(role, inputs, loss)
                trainers.optim_step(role, job.learning_rate(role, step.number))
    step.metrics |= algorithm.metrics(batch, kl_coef, step.number)
    if kl_coef:
        step.kl_scale *= algorithm.next_kl_coef(kl_coef, batch) / kl_coef
    return batch
