"""One rank: its share of every role's model and an engine, which take turns on the device."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from math import ceil
from pathlib import Path
from typing import Any

import psutil
import torch
from megatron.core import parallel_state
from torch import Tensor

from models.files import adapters
from models.files.weights import write_weights
from models.parallel.gather import Keep, whole_shapes, whole_tensors
from workers.batch import Batch, Loss
from workers.cpu import megatron as cpu_shims
from workers.settings import ParallelSettings
from workers.spec import Role, Sampling, Update, WorkerSpec
from workers.training import checkpoint
from workers.training.checkpoint_weights import write_frozen_names
from workers.training.classifier import Classifier
from workers.training.model import MegatronModel
from workers.training.trainer import Trainer


def join_groups(store: Any, rank: int, size: int, layout: ParallelSettings, timeout_s: float) -> None:
    cpu_shims.install()
    backend = "nccl" if torch.cuda.is_available() else "gloo"
    timeout = timedelta(seconds=timeout_s)
    torch.distributed.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=timeout)
    parallel_state.initialize_model_parallel(
        layout.tp,
        layout.pp,
        layout.vpp if layout.vpp > 1 else None,
        context_parallel_size=layout.cp,
        distributed_timeout_minutes=ceil(timeout_s / 60),
    )


class Worker:
    """The verbs of `WorkerGroup` for one rank. The process groups must exist."""

    def __init__(self, spec: WorkerSpec) -> None:
        self._spec = spec
        self._device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        self._dtype = getattr(torch, spec.dtype_on(self._device.type == "cuda"))
        self._peak_bytes, self._sleep_s = 0, 0.0
        self._engine = None
        if spec.rollout:  # first, while the device is empty: vLLM sizes its cache by what is free
            from workers.rollout.engine import Engine

            actor = spec.roles["actor"]
            prefix = adapters.prefix_length(actor.adapter)
            self._engine = Engine(actor.config, spec.rollout, self._dtype, spec.context, prefix)
        self._models: dict[str, Any] = {}
        for name, role in spec.roles.items():
            if role.base_of is None:
                self._models[name] = self._build(role)
                self._offload_all_but(None)

    def _build(self, role: Role) -> MegatronModel | Classifier:
        micro_tokens = self._spec.micro_tokens_on(self._device.type == "cuda")
        if role.head == "classifier":
            return Classifier(role, self._device, self._dtype, micro_tokens)
        kind = Trainer if role.optimizer else MegatronModel
        return kind(role, self._spec.parallel, self._dtype, micro_tokens)

    def replica(self) -> int:
        return parallel_state.get_data_parallel_rank()

    def sync(self) -> None:
        """Whatever else uses the device puts the engine to sleep, so one that is awake is up to date."""
        assert self._engine
        if self._engine.awake:
            return
        with self._using("actor"):
            self._release_cached_memory()
            self._engine.load(self._whole_tensors("actor"))
        self._offload_all_but(None)
        self._release_cached_memory()
        self._engine.wake()

    def generate(
        self, prompts: Sequence[list[int]], seeds: Sequence[int], sampling: Sampling
    ) -> Batch | None:
        assert self._engine
        self.sync()
        batch = self._engine.generate(prompts, seeds, sampling) if prompts else None
        self._note_memory()
        return batch if torch.distributed.get_rank() % self._engine.tp == 0 else None

    def forward(self, role: str, batch: Batch, temperature: float) -> Batch | None:
        if adapted := self._spec.roles[role].base_of:
            with self._using(adapted) as model, model.without_adapter():
                return model.forward(batch, temperature)
        with self._using(role) as model:
            return (
                model.forward(batch) if isinstance(model, Classifier) else model.forward(batch, temperature)
            )

    def train(self, role: str, batch: Batch, loss: Loss, lr: float, temperature: float) -> Update:
        with self._using(role) as model:
            return model.train(batch, loss, lr, temperature)

    def save(self, role: str, folder: Path) -> None:
        with self._using(role) as model:
            checkpoint.save(model.optimizer, folder)
            if self._spec.roles[role].adapter:
                frozen = whole_shapes(model.stages, lambda name: not adapters.is_trained(name))
                if torch.distributed.get_rank() == 0:
                    write_frozen_names(folder, frozen)

    def load(self, role: str, folder: Path) -> None:
        with self._using(role) as model:
            checkpoint.load(model.optimizer, folder)

    def export(self, role: str, folder: Path) -> None:
        adapter = self._spec.roles[role].adapter
        with self._using(role):
            if adapter:
                _write(adapters.write_adapter, folder, self._whole_tensors(role, adapters.is_trained))
            if not isinstance(adapter, adapters.SoftPrompt):  # which no weights could include
                _write(write_weights, folder, self._whole_tensors(role))

    def usage(self) -> dict[str, float]:
        """Since this was last asked. Memory is the GPU's, or on a CPU the process's resident memory."""
        usage = {"peak_memory_gib": self._peak_bytes / 2**30, "sleep_s": self._sleep_s}
        self._peak_bytes, self._sleep_s = 0, 0.0
        return usage

    def _whole_tensors(
        self, role: str, keep: Keep = lambda name: not adapters.is_lora(name)
    ) -> Iterator[dict[str, Tensor]]:
        return whole_tensors(self._models[role].stages, int(self._spec.parallel.bucket_mb * 2**20), keep)

    @contextmanager
    def _using(self, role: str) -> Iterator[Any]:
        if self._engine:
            start = time.perf_counter()
            self._engine.sleep()
            self._sleep_s += time.perf_counter() - start
        self._offload_all_but(role)
        self._models[role].weights.to_device()
        yield self._models[role]
        self._note_memory()

    def _offload_all_but(self, role: str | None) -> None:
        for name, model in self._models.items():
            if name != role and self._spec.parallel.offload == "all":
                model.weights.to_host()

    def _release_cached_memory(self) -> None:
        """vLLM takes its memory from the driver, not from torch's cache."""
        if self._device.type == "cuda":
            torch.cuda.empty_cache()

    def _note_memory(self) -> None:
        if self._device.type == "cuda":  # torch keeps what it has used, so this is the phase's peak
            free, total = torch.cuda.mem_get_info()
            used = total - free
        else:
            used = psutil.Process().memory_info().rss
        self._peak_bytes = max(self._peak_bytes, used)


def _write(writer: Callable[..., None], folder: Path, buckets: Iterator[dict[str, Tensor]]) -> None:
    tensors = (item for bucket in buckets for item in bucket.items())
    if torch.distributed.get_rank() == 0:
        writer(folder, tensors)
    else:
        for _ in tensors:  # the writer needs this rank's shards
            pass
