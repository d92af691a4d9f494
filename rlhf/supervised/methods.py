"""SFT, reward modelling and DPO: one update a step, on the next rows of the data."""

from abc import abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import replace
from itertools import batched, chain
from pathlib import Path

from transformers.models.auto.modeling_auto import MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES

from models.automatic.support import has_plain_score_head
from models.errors import UserError
from rlhf import console
from rlhf.algorithms.supervised import dpo_loss, reward_model_loss, sft_loss
from rlhf.config.supervised import DPOConfig, RMConfig, SFTConfig, SupervisedConfig
from rlhf.roles.policy import Policy
from rlhf.roles.selection import say_what_is_unused, say_what_stays_whole
from rlhf.runs.checkpoints import start_time
from rlhf.runs.method import Method, Steps
from rlhf.runs.step import Step
from rlhf.session import run_to_end
from rlhf.signals import stop_if_asked
from rlhf.supervised.examples import batch_of, load_examples
from workers.batch import Batch, Loss
from workers.launch import Deployment
from workers.spec import Role, WorkerSpec
from workers.training.group import TrainerGroup


def sft(config: SFTConfig) -> Path:
    """Fine-tune a model on the assistant's tokens. Returns the run folder."""
    return run_to_end(SFT(config))


def rm(config: RMConfig) -> Path:
    """Train a Bradley-Terry reward model on pairs. Returns the run folder."""
    return run_to_end(RM(config))


def dpo(config: DPOConfig) -> Path:
    """Train a policy on pairs with DPO. Returns the run folder."""
    return run_to_end(DPO(config))


class SupervisedMethod(Method):
    config: SupervisedConfig
    unit = 2  # responses that the loss needs together

    def __init__(self, config: SupervisedConfig, weights: bool = True) -> None:
        """Without `weights` none need exist."""
        self.config = config
        policy = Policy.open(config.model, weights, config.run.seed, start_time(config.run.dir))
        if template := config.data.chat_template_kwargs.get("chat_template"):
            policy.tokenizer.chat_template = template  # so that the export has the one that it learnt
        roles = self.roles(policy)
        say_what_stays_whole(roles, config.parallel.tp)
        say_what_is_unused(roles)
        masked = roles["actor"].head == "language"
        self.train_examples = load_examples(config.data, "train", policy, masked)
        self.val_examples = load_examples(config.data, "val", policy, masked) if config.data.val else None
        policy = replace(policy, turn_end_ids=frozenset(self.train_examples.turn_end_ids))
        rows = chain(self.train_examples, self.val_examples or ())
        together: Callable[[Iterable[int]], int] = max if self.unit == 1 else sum
        longest = max(len(row.ids) + together(map(len, row.answer.ids)) for row in rows)
        spec = WorkerSpec(roles, config.parallel, config.model.dtype, config.batch.micro_tokens)
        spec = replace(spec, context=longest, update_samples=config.batch.prompts)
        super().__init__(config, policy, spec, self.train_examples, self.val_examples, config.batch.prompts)
        self.callbacks.refuse_rollout_hooks("only rlhf train samples")

    def roles(self, policy: Policy) -> dict[str, Role]:
        return {"actor": policy.actor("language", self.config.actor)}

    @abstractmethod
    def loss(self, trainers: TrainerGroup, batch: Batch) -> tuple[Batch, Loss]:
        """What `TrainerGroup.train` needs for this batch."""

    def loop(self, workers: Deployment, steps: Steps) -> None:
        for step in steps(lambda _: self.validate(workers.trainers)):
            self.step(workers.trainers, step)

    def step(self, trainers: TrainerGroup, step: Step) -> None:
        rows = self.config.batch.prompts
        batch = batch_of(self.train_examples.take(step.advance(rows), rows, self.config.run.seed), self.unit)
        step.count_tokens(batch)
        inputs = self.loss(trainers, batch)
        with console.progress("Training", trainers.share_done):
            step.train(trainers, "actor", *inputs, self.config.actor.rate(step.number))

    def validate(self, trainers: TrainerGroup) -> dict[str, float]:
        """The training metrics as if all rows were one batch, though only a step's worth is held at once."""
        sums: dict[str, float] = defaultdict(float)
        total = 0
        for examples in batched(self.val_examples or (), self.config.batch.prompts):
            stop_if_asked()
            batch, loss = self.loss(trainers, batch_of(examples, self.unit))
            weight = int(batch["mask"].sum()) if batch.unit == 1 else len(examples)  # what the loss averages
            total += weight
            for name, mean in loss(trainers.forward("actor", batch).result(), batch)[1].items():
                sums[f"val/{name.partition('/')[2]}"] += weight * float(mean)
        return {name: value / total for name, value in sums.items()}

    def score_of(self, validation: dict[str, float]) -> float | None:
        return validation.get("val/accuracy", -validation["val/loss"])


class SFT(SupervisedMethod):
    unit = 1

    def loss(self, trainers: TrainerGroup, batch: Batch) -> tuple[Batch, Loss]:
        return sft_loss(batch)


class RM(SupervisedMethod):
    def roles(self, policy: Policy) -> dict[str, Role]:
        # The policy's config is the export's, which must load as a classifier with one output.
        config = policy.config
        if not has_plain_score_head(config):
            raise UserError(
                f"model.path: transformers has no {config.model_type} classifier with a plain score head, "
                "so it could not load the reward model; start from another family"
            )
        config.architectures = [MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES[config.model_type]]
        config.num_labels = 1
        return {"actor": policy.actor("value", self.config.actor)}

    def loss(self, trainers: TrainerGroup, batch: Batch) -> tuple[Batch, Loss]:
        return reward_model_loss(batch)


class DPO(SupervisedMethod):
    config: DPOConfig

    def roles(self, policy: Policy) -> dict[str, Role]:
        return super().roles(policy) | {"reference": policy.reference()}

    def loss(self, trainers: TrainerGroup, batch: Batch) -> tuple[Batch, Loss]:
        reference = trainers.forward("reference", batch).result()["logprobs"]
        return dpo_loss(batch.with_per_token(ref_logprobs=reference), self.config.dpo.beta)
