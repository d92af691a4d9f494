"""What RL is run on: a policy, prompts and rewards. Building this starts no process and loads no weights."""

import hashlib
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from torch import Tensor

from models.errors import UserError
from rlhf import console
from rlhf.config.schemas import Config
from rlhf.data.prompts import Prompt, load_prompts
from rlhf.rewards.scoring import Rewards, Scores
from rlhf.rewards.summary import validation_metrics
from rlhf.roles.policy import Policy
from rlhf.roles.selection import roles_for
from workers.batch import Batch
from workers.group import WorkerGroup
from workers.spec import Role, Sampling, WorkerSpec


class Task:
    def __init__(self, config: Config, weights: bool = True, training: bool = True) -> None:
        """Without `weights` none need exist. Without `training` the prompts are `data.val`."""
        self.config = config
        self.policy = policy = Policy.open(config.model, weights, config.run.seed)
        limit, context = config.rollout.max_response_tokens, policy.context
        if limit >= context:
            raise UserError(f"rollout.max_response_tokens is {limit}, but the model's context is {context}")
        read = partial(load_prompts, config.data, tokenizer=policy.tokenizer, room=context - limit)
        self.prompts = read("train" if training else "val")
        self.val_prompts = read("val") if training and config.data.val else None
        self._sets = [each for each in (self.prompts, self.val_prompts) if each]
        self.sampling = Sampling(
            config.batch.samples_per_prompt, limit, policy.stop_ids, config.rollout.temperature
        )
        longest = max(each.longest for each in self._sets)
        self.spec = worker_spec(config, roles_for(config, policy, weights, training), longest + limit)

    def rewards(self, log: Path | None, steps: int = 0, in_process: bool = False) -> Rewards:
        """To be entered, which starts the reward functions' processes."""
        limit, tokenizer = self.sampling.max_tokens, self.policy.tokenizer
        return Rewards(
            self.config.reward, self._sets, tokenizer, limit, log, steps=steps, in_process=in_process
        )

    def generate(
        self, workers: WorkerGroup, prompts: Sequence[Prompt], sampling: Sampling, *occasion: object
    ) -> Batch:
        """The samples depend on the run's seed, the occasion and each prompt's place, and on no layout."""
        seeds = [_seed(self.config.run.seed, *occasion, place) for place in range(len(prompts))]
        return workers.generate([prompt.ids for prompt in prompts], seeds, sampling)

    def score(
        self, workers: WorkerGroup, rewards: Rewards, prompts: Sequence[Prompt], batch: Batch, step: int
    ) -> Scores:
        def classify(sequences: Batch) -> Tensor:
            outputs = workers.forward("reward", sequences)
            return outputs["logits"] if "logits" in outputs else outputs["scores"][:, None]

        return rewards.score(prompts, batch, step, classify)

    def evaluate(
        self, workers: WorkerGroup, rewards: Rewards, prompts: Sequence[Prompt], step: int
    ) -> tuple[Batch, Scores, dict[str, float]]:
        """Sample and score these prompts as `val.*` says."""
        val, usual = self.config.val, self.sampling
        sampling = Sampling(
            val.samples_per_prompt, usual.max_tokens, usual.stop_ids, val.temperature, val.top_p
        )
        batch = self.generate(workers, prompts, sampling, "validation", step)
        scores = self.score(workers, rewards, prompts, batch, step)
        if scores.first_error:
            console.warn(
                f"{int(scores.failed.sum())} validation samples failed. The first: {scores.first_error}"
            )
        for row in range(0, len(batch), val.samples_per_prompt)[: val.shown]:
            prompt = prompts[row // val.samples_per_prompt].text
            console.say(f"  {scores.reward[row]:6.2f}  {prompt[-200:]!r} -> {scores.texts[row]!r}", "dim")
        return batch, scores, validation_metrics(prompts, batch.group, scores)


def worker_spec(config: Config, roles: dict[str, Role], context: int) -> WorkerSpec:
    sizes = config.batch
    return WorkerSpec(
        roles,
        config.parallel,
        config.model.dtype,
        sizes.micro_tokens,
        config.rollout,
        context,
        step_samples=sizes.prompts * sizes.samples_per_prompt,
        update_samples=(sizes.prompts_per_update or sizes.prompts) * sizes.samples_per_prompt,
    )


def _seed(*parts: object) -> int:
    """62 bits, which leaves room to add a sample's number."""
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:8]) >> 2
