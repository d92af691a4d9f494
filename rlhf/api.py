"""The workers of a config, for a loop of your own."""

from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Self

from torch import Tensor

from models.errors import UserError
from rlhf.config.schemas import Config
from rlhf.data.prompts import Prompt
from rlhf.runs import files
from rlhf.runs.folder import RunFolder
from rlhf.task import Task
from workers.batch import Batch, Loss
from workers.cluster.connection import connect
from workers.group import WorkerGroup
from workers.layout import count_workers
from workers.spec import Update


class Workers:
    """Entering starts them. They hold `actor` and, as the algorithm needs, `reference` and `critic`."""

    def __init__(self, config: Config) -> None:
        self._config, self._task, self._folder = config, Task(config), RunFolder(config.run)
        self._count = count_workers(self._task.spec, config.cluster)
        self.tokenizer = self._task.policy.tokenizer
        self.folder = self._folder.path

    def __enter__(self) -> Self:
        config, task, logs = self._config, self._task, self._folder.logs
        with ExitStack() as stack:
            stack.enter_context(self._folder.locked())
            self._rewards = stack.enter_context(task.rewards(logs / "rewards.log", config.run.steps or 0))
            cluster = stack.enter_context(connect(config.cluster, self._count))
            self._group = stack.enter_context(WorkerGroup(task.spec, cluster, logs, first_import="rlhf"))
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *error: object) -> None:
        self._stack.close()

    def prompts(self, step: int) -> list[Prompt]:
        """`batch.prompts` rows of `data.train`, in the seed's order. Steps count from 1."""
        count = self._config.batch.prompts
        return self._task.prompts.take((step - 1) * count, count, self._config.run.seed)

    def generate(self, prompts: Sequence[Prompt], step: int) -> Batch:
        """Samples from the actor's current weights. The same `step` gives the same random numbers."""
        return self._task.generate(self._group, prompts, self._task.sampling, step, 0)

    def score(self, prompts: Sequence[Prompt], batch: Batch, step: int) -> Tensor:
        """A reward for each response; NaN where it has none."""
        scores = self._task.score(self._group, self._rewards, prompts, batch, step)
        self._rewards.check(scores, step)
        return self._rewards.normalised(scores.reward)

    def forward(self, role: str, batch: Batch) -> dict[str, Tensor]:
        """`logprobs` and `entropy` for each response token, or a critic's `values`."""
        return self._group.forward(self._held(role), batch, self._config.rollout.temperature)

    def train(self, role: str, batch: Batch, loss: Loss, lr: float) -> Update:
        """One optimizer step on the sum of `loss(outputs, micro_batch)` over the batch."""
        temperature = self._config.rollout.temperature
        return self._group.train(self._held(role, trained=True), batch, loss, lr, temperature)

    def save(self, role: str, folder: str | Path) -> None:
        """A role's weights and optimizer state, into a new folder. Any layout can load them."""
        with files.publishing(files.vacant(folder, "folder")) as partial:
            self._group.save(self._held(role, trained=True), partial)

    def load(self, role: str, folder: str | Path) -> None:
        if not Path(folder).expanduser().is_dir():
            raise UserError(f"there is no folder {folder}")
        self._group.load(self._held(role, trained=True), Path(folder).expanduser())

    def export(self, folder: str | Path) -> None:
        """The actor in Hugging Face format, into a new folder."""
        with files.publishing(files.vacant(folder, "folder")) as partial:
            self._task.policy.describe(partial, self._group.dtype)
            self._group.export("actor", partial)

    def _held(self, role: str, trained: bool = False) -> str:
        roles = [name for name, each in self._task.spec.roles.items() if each.optimizer or not trained]
        if role not in roles:
            raise UserError(
                f"the workers {'train' if trained else 'hold'} {', '.join(roles)}, not {role!r}. A reference "
                "comes with algorithm.kl_coef above 0, and a critic with algorithm=ppo"
            )
        return role
