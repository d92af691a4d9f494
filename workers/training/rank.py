"""One trainer rank: its share of every role's model."""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import torch
from megatron.core import parallel_state
from torch import Tensor

from models.families.stored import write_export
from models.files import adapters, storage
from models.parallel.gather import Keep, whole_names, whole_tensors
from workers.batch import Batch, Loss
from workers.colocation import Colocation, Sleeper
from workers.settings import ParallelSettings
from workers.spec import Role, Update, WorkerSpec
from workers.training import checkpoint
from workers.training.checkpoint_files import Manifest
from workers.training.classifier import Classifier
from workers.training.frozen_weights import FrozenWeights
from workers.training.model import MegatronModel
from workers.training.probe import GradientProbe
from workers.training.process_groups import add_groups, groups_of
from workers.training.trainer import Trainer


class TrainerRank:
    """What `TrainerGroup` calls on each rank. The process groups must exist."""

    def __init__(self, spec: WorkerSpec, engine: Sleeper | None = None) -> None:
        """`engine` shares the device, and is put to sleep whenever a role needs it."""
        self.spec, self.bucket_bytes = spec, spec.parallel.bucket_bytes
        self.colocation = Colocation(spec.parallel.offload == "all", engine)
        self._writers: list[checkpoint.Writer] = []
        self.models: dict[str, Any] = {}
        self._saved: dict[str, Any] = {}  # for each role that checkpoints hold, what they hold of it
        add_groups(spec)
        for name, role in spec.roles.items():
            if role.base_of:
                continue
            with groups_of(layout := spec.layout_of(name)):
                self.models[name] = model = self._build(role, layout)
                state = model.optimizer.state if isinstance(model, Trainer) else None
                if isinstance(model, Trainer):
                    self.colocation.park_gradients[name] = model.optimizer.park_gradients
                    self._saved[name] = model.optimizer
                elif role.reset_every and isinstance(model, MegatronModel):
                    self._saved[name] = FrozenWeights(model)
                self.colocation.add(name, model.weights, state if spec.parallel.offloads_optimizer else None)

    def _build(self, role: Role, layout: ParallelSettings) -> MegatronModel | Classifier:
        on_gpu = torch.cuda.is_available()
        dtype, micro_tokens = getattr(torch, self.spec.dtype_on(on_gpu)), self.spec.micro_tokens_on(on_gpu)
        if role.head == "classifier":
            return Classifier(role, self.colocation.device, dtype, micro_tokens)
        kind = Trainer if role.optimizer else MegatronModel
        return kind(role, layout, dtype, micro_tokens)

    def replica(self, role: str = "actor") -> int:
        """Which of the role's data-parallel replicas this rank is a part of."""
        layout = self.spec.layout_of(role)
        if self.spec.roles[role].head == "classifier":  # every tensor-parallel group has all its layers
            return torch.distributed.get_rank() // layout.tp
        with groups_of(layout):
            return parallel_state.get_data_parallel_rank()

    def forward(self, role: str, batch: Batch, temperature: float, top_k: int = 0) -> Batch | None:
        """The batch with the model's outputs as columns, on the one rank of each replica that reports."""
        if adapted := self.spec.roles[role].base_of:
            with self._using(adapted) as model, model.without_adapter():
                return model.forward(batch, temperature, top_k)
        with self._using(role) as model:
            if isinstance(model, Classifier):
                return model.forward(batch)
            return model.forward(batch, temperature, top_k)

    def forward_backward(
        self, role: str, batch: Batch, loss: Loss, temperature: float
    ) -> dict[str, float] | Exception:
        with self._using(role, training=True) as model:
            return model.forward_backward(batch, loss, temperature)

    def optim_step(self, role: str, lr: float) -> Update:
        with self._using(role, training=True) as model:
            return model.optim_step(lr, role)

    def probe(self, role: str) -> dict[str, float]:
        with self._using(role, training=True) as model:
            self._probe = GradientProbe(model.optimizer)
            model.discard_gradients()
        return self._probe.squared_norms

    def move_probe(self, role: str, distance: float | None) -> None:
        with self._using(role, training=True):
            self._probe.move(distance or 0)
        if distance is None:
            del self._probe

    def discard_gradients(self, role: str) -> None:
        with groups_of(self.spec.layout_of(role)):
            self.models[role].discard_gradients()

    def begin_save(self, role: str, folder: Path) -> Manifest:
        """Begin to write this rank's part of the role's state. `saves_are_done` tells how that ends."""
        state = self._saved[role]
        frozen = self.frozen_names(role) if self.spec.roles[role].adapter else None
        self.colocation.offload_optimizers()  # now, and not while the writer reads them
        # A float32 parameter is its own master weight, and offloading moves it at any time.
        moving = self.spec.parallel.offload == "all" and state.in_weights
        with self.colocation.held_by(role) if moving else nullcontext():
            self._writers.append(writer := checkpoint.Writer(state, folder))
            if moving:
                writer.release(only_weights=True)
        return Manifest(writer.chunks, state.updates, frozen)

    def saves_are_done(self, patient: bool) -> bool | OSError:
        """The storage's fault is returned, since a rank that raises ends all workers."""
        if not all(writer.has_ended(patient) for writer in self._writers):
            return False
        outcome: bool | OSError = True
        ended, self._writers = self._writers, []
        for writer in ended:
            try:
                writer.result()
            except OSError as error:
                outcome = OSError(f"rank {torch.distributed.get_rank()}: {error}")
        return outcome

    def load(self, role: str, folder: Path) -> None:
        with self._using(role) as model:
            if isinstance(model, Trainer):
                model.discard_gradients()
            checkpoint.load(self._saved[role], folder)

    def reset(self, role: str) -> None:
        weights = self._saved[role]
        if self.spec.layout_of(role).sizes == self.spec.parallel.sizes:
            with self._using(role):
                weights.copy_from(self.models["actor"])
            return
        with self._using("actor"):
            slices = weights.slices_of(self.whole_tensors("actor"))
        with self._using(role):
            weights.fill(slices)

    def export(self, role: str, folder: Path) -> None:
        adapter = self.spec.roles[role].adapter
        with self._using(role):
            if adapter:
                _write(adapters.write_adapter, folder, self.whole_tensors(role, adapters.is_trained))
            if not isinstance(adapter, adapters.SoftPrompt):  # which no weights could include
                config, base = self.spec.roles[role].config, self.spec.roles[role].local_folder
                _write(partial(write_export, config=config, base=base), folder, self.whole_tensors(role))

    def upload(self, role: str, description: dict[str, bytes], target: Path) -> bool | OSError:
        """Export to object storage, by way of the first rank's own disk. An outage must not end the ranks."""
        if torch.distributed.get_rank():
            self.export(role, target)
            return True
        with tempfile.TemporaryDirectory(prefix="rlhf-upload") as folder:
            storage.write_files(Path(folder), description)
            self.export(role, Path(folder))
            try:
                storage.upload(Path(folder), target)
            except OSError as error:
                return error
        return True

    def usage(self) -> dict[str, float]:
        return self.colocation.usage()

    def frozen_names(self, role: str) -> list[str]:
        """Of a role with an adapter. Every rank must call it."""
        return whole_names(self.models[role].stages, lambda name: not adapters.is_trained(name))

    def whole_tensors(
        self, role: str, keep: Keep = lambda name: not adapters.is_lora(name)
    ) -> Iterator[dict[str, Tensor]]:
        """Buckets of the role's tensors under Hugging Face names.

        The role must hold the device, and its groups must be current.
        """
        return whole_tensors(self.models[role].stages, self.spec.parallel.bucket_bytes, keep)

    @contextmanager
    def _using(self, role: str, training: bool = False) -> Iterator[Any]:
        with groups_of(self.spec.layout_of(role)), self.colocation.held_by(role, training):
            yield self.models[role]


def _write(writer: Callable[..., None], folder: Path, buckets: Iterator[dict[str, Tensor]]) -> None:
    tensors = (item for bucket in buckets for item in bucket.items())
    if torch.distributed.get_rank() == 0:
        writer(folder, tensors)
    else:
        for _ in tensors:  # the writer needs this rank's shards
            pass
