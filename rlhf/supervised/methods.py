"""SFT, reward modelling and DPO: one update a step, on the next rows of the data."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import batched, chain
from pathlib import Path
from typing import Any

from models.automatic.support import has_plain_score_head
from models.errors import UserError
from models.families import is_ported
from models.files.classifiers import make_reward_model
from rlhf import console
from rlhf.algorithms.supervised import dpo_loss, reward_model_loss, sft_loss
from rlhf.config.objects import with_objects
from rlhf.config.schemas import BaseConfig
from rlhf.config.supervised import DPOConfig, RMConfig, SFTConfig, SupervisedConfig
from rlhf.data.prompts import Prompt
from rlhf.episode import Episode
from rlhf.roles.policy import Policy
from rlhf.roles.selection import checked, reference_role
from rlhf.runs.base_job import BaseJob
from rlhf.runs.checkpoints import as_begun
from rlhf.runs.run import Run
from rlhf.runs.step import Step
from rlhf.runs.trainers import Trainers
from rlhf.session import run_to_end
from rlhf.signals import stop_if_asked
from rlhf.supervised.examples import batch_of, load_examples, sequences_of
from workers.batch import Batch, Loss
from workers.launch import Deployment
from workers.spec import Role, WorkerSpec
from workers.training.group import TrainerGroup


def sft(config: SFTConfig, *, data: Any = None, val: Any = None, callbacks: Sequence[Any] = ()) -> Path:
    """Fine-tune a model on the assistant's tokens. Returns the run folder.

    `data` and `val` are lists of rows, or `datasets.Dataset`s, here as in `rm` and `dpo`.
    """
    return _train(with_objects(config, data=data, val=val, callbacks=callbacks))


def rm(config: RMConfig, *, data: Any = None, val: Any = None, callbacks: Sequence[Any] = ()) -> Path:
    """Train a Bradley-Terry reward model on pairs. Returns the run folder."""
    return _train(with_objects(config, data=data, val=val, callbacks=callbacks))


def dpo(config: DPOConfig, *, data: Any = None, val: Any = None, callbacks: Sequence[Any] = ()) -> Path:
    """Train a policy on pairs with DPO. Returns the run folder."""
    return _train(with_objects(config, data=data, val=val, callbacks=callbacks))


@dataclass(frozen=True)
class SupervisedJob(BaseJob):
    """The type of its config says whether it is SFT, reward modelling or DPO."""

    config: SupervisedConfig

    @staticmethod
    def of(config: SupervisedConfig, weights: bool = True) -> "SupervisedJob":
        """Without `weights` none need exist."""
        config, policy = as_begun(config, weights)
        if template := config.data.chat_template_kwargs.get("chat_template"):
            policy.tokenizer.chat_template = template  # so that the export has the one that it learnt
        masked = not isinstance(config, RMConfig)
        train = load_examples(config.data, "train", policy, masked)
        val = load_examples(config.data, "val", policy, masked) if config.data.val else None
        policy = replace(policy, turn_end_ids=frozenset(train.turn_end_ids))
        if not (train.with_images or (val and val.with_images)):
            policy = policy.without_images()
        together: Callable[[Iterable[int]], int] = max if isinstance(config, SFTConfig) else sum
        rows = chain(train, val or ())
        longest = max(len(row.ids) + together(len(x.ids) for x in sequences_of(row.answer)) for row in rows)
        return SupervisedJob(config, policy, train, val, worker_spec(config, policy, weights, longest))


def worker_spec(config: SupervisedConfig, policy: Policy, weights: bool, context: int) -> WorkerSpec:
    """`context` is the most tokens that the loss needs together."""
    roles = _roles(config, policy, weights)
    spec = WorkerSpec(roles, config.parallel, config.model.dtype, config.batch.micro_tokens)
    return checked(replace(spec, context=context, update_samples=config.batch.prompts))


def _train(config: SupervisedConfig) -> Path:
    job = SupervisedJob.of(config)

    def loop(run: Run, workers: Deployment) -> None:
        for step in run.steps(lambda _: validate(job, workers.trainers)):
            run.keep(step, batch := next_batch(job, step))
            learn(job, Trainers(workers.trainers, step), step, batch)

    return run_to_end(job, loop)


def next_batch(job: SupervisedJob, step: Step) -> Batch:
    rows = job.config.batch.prompts
    examples = job.prompts.take(step.advance(rows), rows, job.config.run.seed)
    step.count_tokens(batch := batch_of(examples))
    names = [Prompt([], "", where=each.where) for each in examples]  # of the rows, for rlhf replay
    return replace(batch, episodes=tuple(Episode(names[group]) for group in batch.group.tolist()))


def learn(job: BaseJob, trainers: Trainers, step: Step, batch: Batch) -> None:
    batch, loss = _loss(job.config, trainers.ranks, batch)
    with console.progress("Training", trainers.share_done):
        trainers.forward_backward("actor", batch, loss)
        trainers.optim_step("actor", job.learning_rate("actor", step.number))


def validate(job: SupervisedJob, trainers: TrainerGroup) -> dict[str, float]:
    """The training metrics as if all rows were one batch, though only a step's worth is held at once."""
    sums: dict[str, float] = defaultdict(float)
    total = 0
    for examples in batched(job.val_prompts or (), job.config.batch.prompts):
        stop_if_asked()
        batch, loss = _loss(job.config, trainers, batch_of(examples))
        weight = int(batch["mask"].sum()) if batch.unit == 1 else len(examples)  # what the loss averages
        total += weight
        for name, mean in loss(trainers.forward("actor", batch).result(), batch)[1].items():
            sums[f"val/{name.partition('/')[2]}"] += weight * float(mean)
    return {name: value / total for name, value in sums.items()}


def _loss(config: BaseConfig, trainers: TrainerGroup, batch: Batch) -> tuple[Batch, Loss]:
    if isinstance(config, DPOConfig):
        reference = trainers.forward("reference", batch).result()["logprobs"]
        return dpo_loss(batch.with_per_token(ref_logprobs=reference), config.dpo.beta)
    return reward_model_loss(batch) if isinstance(config, RMConfig) else sft_loss(batch)


def _roles(config: SupervisedConfig, policy: Policy, weights: bool) -> dict[str, Role]:
    if not isinstance(config, RMConfig):
        roles = {"actor": policy.actor("language", config.actor)}
        if isinstance(config, DPOConfig):
            roles["reference"] = reference_role(config.reference, policy, weights)
        return roles
    if not (is_ported(policy.config) or has_plain_score_head(policy.config)):
        raise UserError(
            f"model.path: {policy.config.model_type} has neither a port nor, in transformers, a classifier "
            "with a plain score head, so nothing could load the reward model; start from another family"
        )
    make_reward_model(policy.config)  # which is the export's config too
    return {"actor": policy.actor("value", config.actor)}
