"""Starting one process for each device, with a trainer rank and an engine in it."""

import gc
import os
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from math import lcm
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import torch

from models.files.adapters import prefix_length
from models.files.source import load_tokenizer
from workers.cluster import process
from workers.cluster.actors import Actors
from workers.cluster.connection import Cluster
from workers.machine import require_usable_gpu
from workers.memory.resolve import MemorySettings, gpu_bytes, resolve_memory
from workers.rollout.group import EngineGroup
from workers.spec import WorkerSpec
from workers.training.group import TrainerGroup
from workers.weight_sync import WeightSync

if TYPE_CHECKING:
    from workers.rollout.engine import Engine
    from workers.training.rank import TrainerRank


class Deployment:
    """The running workers: `trainers`, `engines`, and the `weights` that go from one to the other."""

    def __init__(
        self,
        spec: WorkerSpec,
        cluster: Cluster,
        logs: Path,
        first_import: str = "workers",
        shared: bool = True,
    ) -> None:
        """`shared` says that every node must see `logs`. Otherwise each keeps its own under that path."""
        self.size = size = cluster.workers
        engine_tp = spec.rollout.tp if spec.rollout else 1
        self._actors = actors = Actors(cluster, lcm(spec.parallel.tp, engine_tp), first_import, logs)
        with tempfile.NamedTemporaryFile(dir=logs) as marker:
            actors.run(process.open_log, [(Path(marker.name), rank, shared) for rank in range(size)])
        if cluster.on_gpus:
            actors.run(require_usable_gpu, [(spec.rollout is not None,)] * size)

        # Every rank works the settings out, so that all import Megatron at the same time.
        smallest_gpu = min(actors.run(gpu_bytes, [()] * size))
        self.memory: MemorySettings = actors.run(
            _resolve_memory, [(spec, size, smallest_gpu, cluster.settings.gpu_bytes)] * size
        )[0]
        spec = self.memory.spec

        nodes = actors.run(process.node, [()] * size)
        (address,) = actors.run(process.listen, [()])
        timeout_s = cluster.settings.timeout_s
        replicas = actors.run(
            _start, [(spec, rank, size, nodes.count(nodes[rank]), address, timeout_s) for rank in range(size)]
        )
        self.trainers = TrainerGroup(actors, spec, spec.dtype_on(cluster.on_gpus), replicas)
        self.engines = EngineGroup(actors, engine_tp)
        self.weights = WeightSync(actors)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._actors.close()

    def map[Item, Result](self, function: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
        """Spread plain work over the workers' processes."""
        shares = self._actors.run(_apply, [(function, items[rank :: self.size]) for rank in range(self.size)])
        return [shares[index % self.size][index // self.size] for index in range(len(items))]

    @contextmanager
    def profile(self, file: Path) -> Iterator[None]:
        """Trace rank 0 into a file in Chrome's trace format."""
        self._actors.run(process.start_profile, [()])
        yield
        self._actors.run(process.stop_profile, [(file,)])


def build_rank(spec: WorkerSpec) -> tuple["TrainerRank", "Engine | None"]:
    """This process's trainer rank and engine. The process groups must exist."""
    from workers.training.rank import TrainerRank

    engine = None
    if spec.rollout:  # first, while the device is empty: vLLM sizes its cache by what is free
        from workers.rollout.engine import Engine

        actor, dtype = spec.roles["actor"], getattr(torch, spec.dtype_on(torch.cuda.is_available()))
        engine = Engine(
            actor.config,
            spec.rollout,
            dtype,
            spec.context,
            prefix_length(actor.adapter),
            lambda: load_tokenizer(actor.local_folder(), actor.key),
        )
    return TrainerRank(spec, engine), engine


def _resolve_memory(spec: WorkerSpec, size: int, actual: int, named: int) -> MemorySettings:
    gc.disable()  # the imports make a million objects that live for the whole run; `_start` ends this
    return resolve_memory(spec, size, actual, named)


def _start(
    spec: WorkerSpec, rank: int, size: int, neighbours: int, address: tuple[str, int], timeout_s: float
) -> int:
    """Returns the data-parallel rank. `neighbours` counts the workers that share this node's cores."""
    os.environ.update(RANK=str(rank), LOCAL_RANK="0", WORLD_SIZE=str(size))
    process.share_cores(neighbours)
    from workers.training.rank import join_groups

    join_groups(process.meet(address, rank, size, timeout_s), rank, size, spec.parallel, timeout_s)
    process.held["trainer"], process.held["engine"] = build_rank(spec)
    gc.freeze()
    gc.enable()
    return process.held["trainer"].replica()


def _apply(function: Callable[[Any], Any], items: Sequence[Any]) -> list[Any]:
    return [function(item) for item in items]
