"""The workers of a config, for a loop of your own."""

from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any, Self

from torch import Tensor

from models.errors import UserError
from models.files import storage
from rlhf.config.schemas import Config
from rlhf.data.prompts import Prompt
from rlhf.rollout.environment import Environment
from rlhf.rollout.stream import RolloutStream
from rlhf.runs import files
from rlhf.session import Session
from workers.batch import Batch, Loss
from workers.spec import Update


class Workers:
    """Entering starts them. They hold `actor` and, as the algorithm needs, `reference` and `critic`."""

    def __init__(self, config: Config) -> None:
        if config.rollout.lag or config.rollout.segments > 1:
            raise UserError(
                "rollout.segments and rollout.lag belong to rlhf.train's loop; leave them out here"
            )
        self._config, self._environment = config, Environment(config)
        plugins = partial(self._environment.running, steps=config.run.steps or 0)
        self._session = Session(config, self._environment.spec, plugins, command=False)
        self.tokenizer = self._environment.policy.tokenizer
        self.folder = self._session.folder.home

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            stack.enter_context(self._session)
            workers = stack.enter_context(self._session.workers())
            self._stack = stack.pop_all()
        self._trainers, self._weights = workers.trainers, workers.weights
        self._rollouts = RolloutStream(self._environment, workers)
        return self

    def __exit__(self, *error: Any) -> None:
        self._stack.__exit__(*error)

    def prompts(self, step: int) -> list[Prompt]:
        """`batch.prompts` rows of `data.train`, in the seed's order. Steps count from 1."""
        count = self._config.batch.prompts
        return self._environment.prompts.take((step - 1) * count, count, self._config.run.seed)

    def generate(self, prompts: Sequence[Prompt], step: int) -> Batch:
        """Samples from the actor's current weights. The same `step` gives the same random numbers."""
        return self._rollouts.generate(prompts, step)

    def score(self, prompts: Sequence[Prompt], batch: Batch, step: int) -> Tensor:
        """A reward for each response; NaN where it has none."""
        rewards = self._environment.rewards
        talks = self._rollouts.conversations(batch)
        scores = rewards.score(prompts, batch, step, self._rollouts.classify, conversations=talks)
        rewards.check(scores, step)
        return rewards.normalised(scores.reward)

    def forward(self, role: str, batch: Batch) -> dict[str, Tensor]:
        """`logprobs` and `entropy` for each response token, or a critic's `values`."""
        return self._trainers.forward(self._held(role), batch, self._config.rollout.temperature).result()

    def train(self, role: str, batch: Batch, loss: Loss, lr: float) -> Update:
        """One optimizer step on the sum of `loss(outputs, micro_batch)` over the batch."""
        temperature = self._config.rollout.temperature
        return self._trainers.train(self._to_change(role), batch, loss, lr, temperature).result()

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
        description = self._environment.policy.description(self._trainers.dtype)
        with files.publishing(files.vacant(folder, "folder")) as unfinished:
            self._trainers.export("actor", description, unfinished).result()

    def _to_change(self, role: str) -> str:
        if role == "actor":
            self._weights.publish(self._weights.version + 1)
        return self._held(role, trained=True)

    def _held(self, role: str, trained: bool = False) -> str:
        roles = [name for name, each in self._environment.spec.roles.items() if each.optimizer or not trained]
        if role not in roles:
            raise UserError(
                f"the workers {'train' if trained else 'hold'} {', '.join(roles)}, not {role!r}. A reference "
                "comes with algorithm.kl_coef above 0, and a critic with algorithm=ppo"
            )
        return role
