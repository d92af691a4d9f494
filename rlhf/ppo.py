"""The RL loop of PPO and its relatives.

Every object here lives in the controller, which holds no model. The models are on the workers, which are
reached through the `Deployment`.

Job            what the run is made of: the settings, the policy's config and tokenizer, the data, the rewards
BaseJob        the part of a `Job` that training needs. `rlhf replay` makes one without data or rewards
Run            hands out the steps. It resumes before the first, resets the reference before one if that is
               due, and validates, logs and saves after each
Step           all that a step changes on the controller, which the `Run` then logs or saves: its metrics, its
               place in the data, the KL scale, the groups it carries over, and the `samples` for the log
Deployment     the running workers: Megatron `trainers`, vLLM `engines`, and the `weights` sync between them
RolloutStream  draws prompts, has them sampled and scored, and keeps the groups that a step does not take
Group          one prompt's episodes. An episode is one sample: a response, or all the turns of an agent
Batch          episodes as flat tensors on the CPU, with named columns for each token and for each response
Algorithm      the arithmetic: advantages, and the losses that the workers run. It holds no state
Trainers       `Deployment.trainers` for one step: each call waits, and counts in the step's metrics.
               A role names the model: actor, critic, reference or teacher
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from rlhf import console
from rlhf.algorithms.algorithm import Algorithm
from rlhf.config.objects import with_objects
from rlhf.config.schemas import Config
from rlhf.episode import Group
from rlhf.job import Job
from rlhf.rollout.batching import batch_of
from rlhf.rollout.evaluation import validate
from rlhf.rollout.stream import RolloutStream
from rlhf.rollout.trial import try_rewards
from rlhf.runs.base_job import BaseJob
from rlhf.runs.run import Run
from rlhf.runs.samples import sample_rows
from rlhf.runs.step import Step
from rlhf.runs.trainers import Trainers
from rlhf.session import run_to_end
from workers.batch import Batch
from workers.launch import Deployment


def train(
    config: Config, *, reward: Any = None, data: Any = None, val: Any = None, callbacks: Sequence[Any] = ()
) -> Path:
    """Run PPO, or the relative that `config.algorithm` describes, to its end. Returns the run folder.

    `reward` is a function or a list of them. `data` and `val` are lists of rows, or `datasets.Dataset`s.
    """
    job = Job.of(with_objects(config, reward, data, val, callbacks))
    return run_to_end(job, partial(loop, job, Algorithm(job.config)), trial=partial(try_rewards, job))


def loop(job: Job, algorithm: Algorithm, run: Run, workers: Deployment) -> None:
    """Sample, train, and publish the new weights, for each step that the run has left.

    If a worker is lost, this is called again with new workers and a `Run` from the last checkpoint.
    """
    rollouts = RolloutStream(job, workers, run.callbacks.keeps)  # which asks each `keep_prompt`
    for step in run.steps(validate=partial(validate, job, workers)):
        groups: list[Group] = rollouts.take(step)  # sampled and scored
        batch: Batch = run.callbacks.on_batch(step, batch_of(groups, job.rewards.normalised))
        run.keep(step, batch)  # written in the background, for rlhf replay
        with rollouts.sampling_ahead(step):  # under rollout.lag, this samples the next step's groups
            if len(batch):  # dynamic sampling may have found nothing to learn from
                trainers = Trainers(workers.trainers, step, job.sampling.temperature)
                batch = learn(job, algorithm, trainers, step, batch)
        workers.weights.publish(version=step.number)  # the engines get the weights when they next sample
        step.samples = sample_rows(batch, job.policy.tokenizer, job.config.run.logged_samples)


def learn(job: BaseJob, algorithm: Algorithm, trainers: Trainers, step: Step, batch: Batch) -> Batch:
    """Train on a step's scored batch. Returns it with the models' outputs and the advantages."""
    # The scale stays 1 unless algorithm.kl_target adapts it.
    kl_coef = algorithm.settings.kl_coef * step.kl_scale
    # Each is a forward pass, such as ("ref_logprobs", "reference", "logprobs").
    for column, role, output in algorithm.needs(batch, step.number):
        batch = batch.with_per_token(**{column: trainers.forward(role, batch, [output])[output]})
    if algorithm.settings.advantage == "otb":
        sharp = replace(trainers, temperature=trainers.temperature / 2).forward("actor", batch, ["logprobs"])
        batch = batch.with_per_token(sharp_logprobs=sharp["logprobs"])
    if job.teachers:
        top_k = algorithm.settings.teacher_top_k or 0
        batch = batch.with_per_token(**job.teachers.grade(trainers.forward, batch, top_k))
    with step.timed("advantages"):
        batch = algorithm.with_advantages(batch, kl_coef, log=step.metrics.update)

    with console.progress("Training", trainers.share_done):
        for role, mini_batch, loss in algorithm.updates(batch, kl_coef, step.number):
            trainers.forward_backward(role, mini_batch, loss)
            trainers.optim_step(role, job.learning_rate(role, step.number))

    step.metrics |= algorithm.metrics(batch, kl_coef, step.number)
    if kl_coef:
        step.kl_scale *= algorithm.next_kl_coef(kl_coef, batch) / kl_coef
    return algorithm.as_trained(batch)  # with a teacher's term, which the loss adds to the advantages
