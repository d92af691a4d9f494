"""The workers' processes, before they hold any model. Importing this is quick."""

import gc
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from importlib import import_module
from math import lcm

from models.errors import UserError
from workers.cluster.actors import Actors
from workers.cluster.connection import Cluster, address_of, local_gpus
from workers.cluster.placement import blocks_for, spans_hosts
from workers.settings import ClusterSettings, ParallelSettings, RolloutSettings


@dataclass(frozen=True)
class Processes:
    """What the settings say of them."""

    layouts: Sequence[ParallelSettings]  # of all roles
    rollout: RolloutSettings | None  # there is no engine without it

    @property
    def engine_workers(self) -> int:
        return self.rollout.workers if self.rollout else 0

    @property
    def engine_tp(self) -> int:
        return self.rollout.tp if self.rollout else 1

    def count(self, settings: ClusterSettings) -> int:
        """How many a run gets, found without starting Ray."""
        if address_of(settings):
            if settings.workers is None:
                raise UserError(
                    "cluster.workers is required on an existing cluster: the number of devices to use"
                )
            return settings.workers
        gpus, replica = local_gpus(settings), lcm(*(each.replica_size for each in self.layouts))
        fewest = replica + self.engine_workers if self.engine_workers else lcm(replica, self.engine_tp)
        workers = settings.workers or gpus or fewest
        if workers > gpus and (gpus or settings.device == "cuda"):
            raise UserError(f"cluster.workers: the run needs {workers} GPUs, and this machine has {gpus}")
        return workers

    def divide(self, workers: int) -> bool:
        """Whether so many make up whole groups of every kind."""
        blocks = blocks_for(self.layouts, workers, self.engine_workers, self.engine_tp)
        return all(block.ranks > 0 and block.ranks % lcm(block.tp, *block.wider) == 0 for block in blocks)

    def start(self, cluster: Cluster, first_import: str = "workers") -> Actors:
        """They go on to import their libraries after this has returned."""
        blocks = blocks_for(self.layouts, cluster.workers, self.engine_workers, self.engine_tp)
        actors = Actors(cluster, blocks, first_import)
        if spans_hosts(actors.seats, blocks):
            cluster.warn("the nodes are too small for a parallel.tp or rollout.tp, which now spans several")
        trainers = cluster.workers - self.engine_workers
        kinds = [(True, bool(self.rollout) and not self.engine_workers)] * trainers
        actors.start(_import_libraries, kinds + [(False, True)] * self.engine_workers)
        return actors


def _import_libraries(is_trainer: bool, has_engine: bool) -> None:
    """Nobody waits for this. An import that fails here fails again when the models are built."""
    if is_trainer:
        # Megatron takes seconds to import these where they are installed, for features that we do not use.
        hidden = [name for name in ("flashinfer", "wandb") if name not in sys.modules]
        sys.modules.update(dict.fromkeys(hidden))  # type: ignore[arg-type]
        try:
            import_module("workers.training.rank")
        finally:
            for name in hidden:
                del sys.modules[name]
    if has_engine:
        import_module("workers.rollout.engine")
    gc.freeze()  # or each of the full collections in vLLM's start would go through all that
