"""Building a trainer rank, an engine or both in each worker's process."""

import gc
import os
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch.distributed import PrefixStore

from models.families import experts_of
from models.families.engines import require_cpu_kernels, require_samplable
from models.files.adapters import prefix_length
from models.files.source import load_tokenizer
from models.files.storage import private_cache
from workers.cluster import process
from workers.cluster.actors import Actors
from workers.machine import require_usable_gpu
from workers.memory.resolve import MemorySettings, gpu_bytes, resolve_memory
from workers.model_files import provide_models
from workers.rollout.group import EngineGroup
from workers.spec import WorkerSpec
from workers.training.group import TrainerGroup
from workers.weight_sync import WeightSync, join_links

if TYPE_CHECKING:
    from workers.rollout.engine import Engine
    from workers.training.rank import TrainerRank


class Deployment:
    """The running workers: `trainers`, `engines`, and the `weights` that go from one to the other."""

    def __init__(self, spec: WorkerSpec, actors: Actors, logs: Path, shared: bool = True) -> None:
        """`shared` says that every node must see `logs`. Otherwise it lies in each node's own cache."""
        self._actors, cluster = actors, actors.cluster
        if spec.rollout:
            require_samplable(spec.roles["actor"].config, cluster.on_gpus)
            if not cluster.on_gpus:
                require_cpu_kernels(
                    spec.roles["actor"].config, spec.rollout.fp8, bool(spec.rollout.speculate)
                )
        self.size = size = cluster.workers
        trainers, engine_tp = size - spec.engine_workers, spec.rollout.tp if spec.rollout else 1
        _open_logs(actors, logs, shared)
        if cluster.on_gpus:
            actors.run(require_usable_gpu, [()] * size)

        provide_models(actors, spec.roles.values())

        smallest_gpu = min(actors.run(gpu_bytes, [()] * size))
        (memory,) = actors.run(resolve_memory, [(spec, size, smallest_gpu, cluster.settings.gpu_bytes)])
        self.memory: MemorySettings = memory
        spec = self.memory.spec

        nodes = [seat.node for seat in actors.seats]
        (address,) = actors.run(process.listen, [()])
        timeout_s = cluster.settings.timeout_s
        replicas = actors.run(
            _start, [(spec, rank, size, nodes.count(nodes[rank]), address, timeout_s) for rank in range(size)]
        )
        self.trainers = TrainerGroup(actors, spec, spec.dtype_on(cluster.on_gpus), replicas[:trainers])
        self.engines = EngineGroup(actors, range(trainers if spec.engine_workers else 0, size), engine_tp)
        self.weights = WeightSync(actors, spec)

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
    from workers.training.process_groups import add_groups
    from workers.training.rank import TrainerRank

    # These two first, while the device is empty: NCCL takes its buffers, and vLLM goes by what is then free.
    add_groups(spec)
    engine = _build_engine(spec) if spec.rollout and not spec.engine_workers else None
    return TrainerRank(spec, engine), engine


def _build_engine(spec: WorkerSpec) -> "Engine":
    from workers.rollout.engine import Engine
    from workers.rollout.tower import EngineTower

    assert spec.rollout
    actor, dtype = spec.roles["actor"], getattr(torch, spec.dtype_on(torch.cuda.is_available()))
    return Engine(
        actor.config,
        spec.rollout,
        dtype,
        spec.context,
        prefix_length(actor.adapter),
        lambda: load_tokenizer(actor.local_folder(), actor.key),
        folder=actor.local_folder() if spec.rollout.speculate == "mtp" else None,
        tower=EngineTower(actor.vision, actor.local_folder(), dtype) if actor.vision else None,
    )


def _open_logs(actors: Actors, logs: Path, shared: bool) -> None:
    ranks, actors.stacks_log = range(actors.size), logs / "stacks.log"
    if not shared:
        actors.run(process.open_local_log, [(logs.relative_to(private_cache()), rank) for rank in ranks])
        return
    with tempfile.NamedTemporaryFile(dir=logs) as marker:
        actors.run(process.open_log, [(Path(marker.name), rank) for rank in ranks])


def _start(
    spec: WorkerSpec, rank: int, size: int, neighbours: int, address: tuple[str, int], timeout_s: float
) -> dict[str, int]:
    """Returns a trainer's replica in each role. `neighbours` counts the workers on this node's cores."""
    trainers, held = size - spec.engine_workers, process.held
    is_trainer = rank < trainers
    # Engines on workers of their own are a world apart, and only the link joins the two.
    own_rank, own_size = (rank, trainers) if is_trainer else (rank - trainers, spec.engine_workers)
    os.environ.update(RANK=str(own_rank), LOCAL_RANK="0", WORLD_SIZE=str(own_size))
    process.share_cores(neighbours)
    store = process.meet(address, rank, size, timeout_s)
    if is_trainer:
        from workers.training.communicators import connect_groups
        from workers.training.process_groups import join_groups

        join_groups(PrefixStore("trainers", store), own_rank, own_size, spec.parallel, timeout_s)
        connect_groups(with_experts=any(experts_of(role.config) for role in spec.roles.values()))
        held["trainer"], held["engine"] = build_rank(spec)
    else:
        process.join_world(PrefixStore("engines", store), own_rank, own_size, timeout_s)
        held["engine"] = _build_engine(spec)
    join_links(store, spec, rank, size, timeout_s)
    gc.freeze()
    gc.enable()
    return {role: held["trainer"].replica(role) for role in spec.roles if is_trainer}


def _apply(function: Callable[[Any], Any], items: Sequence[Any]) -> list[Any]:
    return [function(item) for item in items]
