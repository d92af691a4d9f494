"""The RL step: sync, generate, score, estimate advantages, update."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from rlhf.algorithms.algorithm import Algorithm
from rlhf.cli.check import try_rewards
from rlhf.config.schemas import Config
from rlhf.experience import Collector
from rlhf.runs.loop import run_to_end
from rlhf.runs.method import Method
from rlhf.runs.samples import sample_rows
from rlhf.runs.step import Step
from rlhf.task import Task
from workers.batch import Batch
from workers.group import WorkerGroup


def train(config: Config) -> Path:
    """Run PPO, or the relative that `config.algorithm` describes, to its end. Returns the run folder."""
    return run_to_end(PPO(config))


class PPO(Method):
    config: Config

    def __init__(self, config: Config) -> None:
        self.algorithm = Algorithm(config.algorithm, config.rollout.max_response_tokens)
        self.task = task = Task(config)
        super().__init__(config, task.policy, task.spec, task.prompts, task.val_prompts, config.batch.prompts)

    def step(self, workers: WorkerGroup, step: Step) -> None:
        with step.timed("sync"):
            workers.sync()
        prompts, batch = self.collector.collect(workers, step)
        if not len(batch):
            return
        batch = self._with_model_outputs(workers, step, batch)
        kl_coef = self.config.algorithm.kl_coef * step.kl_scale
        with step.timed("advantages"):
            batch = self.algorithm.with_advantages(batch, kl_coef)
        for update in self._updates(batch):
            if "critic" in self.spec.roles:
                step.train(workers, "critic", *self.algorithm.value_loss(update), self.config.critic)
            if step.number > self.config.algorithm.critic_warmup:
                loss = self.algorithm.policy_loss(update, kl_coef)
                step.train(workers, "actor", *loss, self.config.actor, self.config.rollout.temperature)
        if kl_coef:
            step.metrics["actor/kl_coef"] = kl_coef
            step.kl_scale *= self.algorithm.next_kl_coef(kl_coef, batch) / kl_coef
        step.samples = sample_rows(prompts, batch, self.policy.tokenizer, self.config.run.logged_samples)

    def _with_model_outputs(self, workers: WorkerGroup, step: Step, batch: Batch) -> Batch:
        """Only the passes that the algorithm needs: with one update, the old policy is the current one."""
        sizes = self.config.batch
        one_update = sizes.passes == 1 and len(batch.prompt_lengths) <= (
            sizes.prompts_per_update or sizes.prompts
        )
        warming_up = step.number <= self.config.algorithm.critic_warmup
        passes = {"reference": ("ref_logprobs", "logprobs"), "critic": ("values", "values")}
        if warming_up or not one_update:
            passes["actor"] = ("old_logprobs", "logprobs")
        for role, (column, output) in passes.items():
            if role in self.spec.roles:
                with step.timed(f"forward_{role}"):
                    outputs = workers.forward(role, batch, self.config.rollout.temperature, only=output)
                batch = batch.with_per_token(**{column: outputs[output]})
        if warming_up:  # otherwise the policy loss measures it
            gap = batch["old_logprobs"] - batch["sampler_logprobs"]
            step.metrics["rollout/logprob_gap"] = gap.abs().mean().item()
        return batch

    def _updates(self, batch: Batch) -> Iterator[Batch]:
        sizes = self.config.batch
        update_of = batch.group // (sizes.prompts_per_update or sizes.prompts)
        for index in update_of.unique().tolist() * sizes.passes:
            update = batch.select(torch.nonzero(update_of == index)[:, 0])
            if update["mask"].any():  # or Adam would move the weights on momentum alone
                yield update

    def validate(self, workers: WorkerGroup, step: int) -> tuple[dict[str, float], float | None]:
        _, _, metrics = self.task.evaluate(workers, self.rewards, list(self.task.val_prompts or ()), step)
        return metrics, metrics.get("val/reward")

    @contextmanager
    def running(self, logs: Path) -> Iterator[None]:
        with self.task.rewards(logs / "rewards.log", self.steps) as self.rewards:
            try_rewards(self.task, self.rewards)
            self.collector = Collector(self.task, self.rewards, self.algorithm)
            yield
