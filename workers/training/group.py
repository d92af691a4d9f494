"""The trainer ranks as one object. Each is sent only its share of a batch."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from functools import cache
from pathlib import Path
from typing import Any

import ray

from models.errors import RunStopped, UserError
from models.files import storage
from workers.balance import rank_shares
from workers.batch import Batch, Columns, Loss
from workers.cluster import process
from workers.cluster.actors import Actors, Pending
from workers.spec import Update, WorkerSpec
from workers.training.checkpoint_files import index_files
from workers.training.image_checks import check_images
from workers.training.top_k import top_id_columns
from workers.training.transfer import RaggedColumn, Share, in_row_order, ragged_columns

_PHASES = {"begin_save": "save", "saves_are_done": "save", "upload": "export", "optim_step": "update"}


class TrainerGroup:
    """A call returns at once. The ranks work through their calls in order, and `result()` waits for one."""

    def __init__(self, actors: Actors, spec: WorkerSpec, dtype: str, replicas: list[dict[str, int]]) -> None:
        """`replicas` has each rank's data-parallel rank in each role."""
        self.spec, self.dtype, self.size = spec, dtype, len(replicas)
        self._actors = actors
        self._replicas = {role: [rank[role] for rank in replicas] for role in spec.roles}
        self.with_gradients: set[str] = set()  # the roles whose gradients wait for an `optim_step`

    @property
    def trained_roles(self) -> list[str]:
        return [name for name, role in self.spec.roles.items() if role.optimizer]

    @property
    def saved_roles(self) -> list[str]:
        """Those whose weights change, and which a checkpoint therefore holds."""
        return [name for name, role in self.spec.roles.items() if role.optimizer or role.reset_every]

    def forward(
        self, role: str, batch: Batch, temperature: float = 1.0, only: Collection[str] = (), top_k: int = 0
    ) -> Pending[Columns]:
        """The model's outputs (see `Loss`) in the batch's order; a classifier's are `logits`.

        With `top_k`, a language model also gives the `top_ids` and `top_logprobs` of its likeliest tokens.
        """
        asked = {
            name: x for name, x in top_id_columns(batch).items() if not only or f"logprobs_at_{name}" in only
        }
        rows_by_replica, shares = self._share(role, batch.bare().with_per_token(**asked))
        rows_by_rank = [rows_by_replica[replica] for replica in self._replicas[role]]
        call = self._actors.start(
            _forward, ((role, share, temperature, only, top_k) for share in shares), f"forward {role}"
        )
        return call.then(lambda answers: in_row_order(zip(rows_by_rank, answers, strict=True)))

    def forward_backward(
        self, role: str, batch: Batch, loss: Loss, temperature: float = 1.0
    ) -> Pending[dict[str, float]]:
        """Add the gradient of the loss's sum over the batch to the role's. The result is the loss's metrics.

        If the loss has raised, so does the result, and the role's gradients since its last step are dropped.
        """

        def metrics(answers: list[dict[str, float] | Exception]) -> dict[str, float]:
            for error in (each for each in answers if isinstance(each, Exception)):
                self.with_gradients.discard(role)
                self._on_all("discard_gradients", role).result()
                if isinstance(error, UserError):  # whose message says it all
                    raise error
                raise RunStopped(f"the {role}'s loss raised:\n{error}")
            return _summed(answers)

        top_id_columns(batch)  # which refuses a wrong shape here, and not on the workers
        _, shares = self._share(role, batch)
        arguments = (("trainer", "forward_backward", role, share, loss, temperature) for share in shares)
        self.with_gradients.add(role)
        return self._actors.start(process.call, arguments, f"train {role}").then(metrics)

    def optim_step(self, role: str, lr: float) -> Pending[Update]:
        """Clip and apply the gradients of the role's `forward_backward` calls since its last step."""
        self.with_gradients.discard(role)
        return self._on_all("optim_step", role, lr).then(
            lambda updates: Update(_summed(each.metrics for each in updates), updates[0].grad_norm)
        )

    def probe(self, role: str) -> Pending[dict[str, float]]:
        """Take the role's gradient for `move_probe`. The result is its squared norm by the tensor's name."""
        self.with_gradients.discard(role)
        return self._on_all("probe", role).then(_summed)

    def move_probe(self, role: str, distance: float | None) -> Pending[Any]:
        """Move the weights by so many times that gradient. None restores them, and ends the probe."""
        return self._on_all("move_probe", role, distance)

    def begin_save(self, role: str, folder: Path) -> Pending[dict[str, bytes]]:
        """Begin to write the master weights and optimizer state, which any layout can load.

        Training may go on at once. The result has the files that the caller must add to the folder.
        """
        return self._on_all("begin_save", role, folder).then(index_files)

    def saves_are_done(self, patient: bool) -> Pending[bool]:
        """The result raises if a rank has failed to write. If `patient`, it comes once all have written."""
        return self._on_all("saves_are_done", patient).then(_all_saved)

    def load(self, role: str, folder: Path) -> Pending[Any]:
        self.with_gradients.discard(role)
        return self._on_all("load", role, folder)

    def reset(self, role: str) -> Pending[Any]:
        """Give a role that has `reset_every` the actor's weights."""
        return self._on_all("reset", role)

    def export(self, role: str, description: dict[str, bytes], folder: Path) -> Pending[Any]:
        """Write a Hugging Face model: the description's files, and the weights as safetensors."""
        if storage.is_remote(folder):
            return self._on_all("upload", role, description, folder).then(_all_saved)
        storage.write_files(folder, description)
        return self._on_all("export", role, folder)

    def share_done(self) -> float:
        """Of the present forward pass or update, a few seconds ago."""
        return self._actors.share_done()

    def usage(self) -> dict[str, float]:
        """The most that any rank has used since this was last asked."""
        ranks = self._on_all("usage").result()
        return {name: max(rank[name] for rank in ranks) for name in ranks[0]}

    def _on_all(self, method: str, *arguments: Any) -> Pending[list[Any]]:
        return self._actors.start(
            process.call, [("trainer", method, *arguments)] * self.size, _PHASES.get(method, method)
        )

    def _share(self, role: str, batch: Batch) -> tuple[list[list[int]], Iterator[Any]]:
        """Each replica's rows, and each rank's share. Shares are made lazily, so the first starts early."""
        check_images(batch, self.spec.roles[role])
        batch = batch if role == "actor" else batch.without_routes()  # other models route for themselves
        replicas = self._replicas[role]
        rows = rank_shares(batch, max(replicas) + 1)
        share_of = cache(lambda replica: ray.put(Share(batch, rows[replica])))
        return rows, map(share_of, replicas)


def _forward(
    role: str, share: Batch, temperature: float, only: Collection[str], top_k: int
) -> dict[str, RaggedColumn]:
    batch = process.call("trainer", "forward", role, share, temperature, top_k)
    return {} if batch is None else ragged_columns(batch, only)


def _all_saved(outcomes: list[bool | OSError]) -> bool:
    for outcome in outcomes:
        if isinstance(outcome, OSError):
            raise outcome
    return all(outcomes)


def _summed(shares: Iterable[Any]) -> dict[str, float]:
    metrics: Counter[str] = Counter()
    for share in shares:
        metrics.update(share)
    return dict(metrics)
