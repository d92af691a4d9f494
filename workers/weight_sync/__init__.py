"""The actor's weights on their way from the trainer ranks to the engines, under version numbers.

Dense tensors are made whole on all ranks of a replica. Experts, which are most of a mixture, go straight from
their holders to the engine's ranks, each of which gets only its `regions`. While an engine does not yet know
those, the experts go the dense tensors' way.
"""

from workers.cluster import process
from workers.cluster.actors import Actors
from workers.spec import WorkerSpec
from workers.weight_sync.colocated import load_engine
from workers.weight_sync.separate import join_links, send_or_receive

__all__ = ["WeightSync", "join_links", "load_engine"]


class WeightSync:
    def __init__(self, actors: Actors, spec: WorkerSpec) -> None:
        self._actors, self._spec = actors, spec
        self.version = 0
        self.sent_bytes = 0  # to engines on other devices, in the latest delivery
        # Of those. Engines that share a device lose their weights to any call of the trainers.
        self._has_delivered = self._is_delivered = False

    def publish(self, version: int) -> None:
        """Give the actor's present weights this number. Whatever changes them must be followed by this.

        Nothing is sent yet. An engine that shares the trainers' device would lose the weights again to a
        checkpoint or an export.
        """
        self.version, self._is_delivered = version, False

    def deliver(self) -> None:
        """Load the published weights into the engines, unless they already have them."""
        actors, spec = self._actors, self._spec
        if not spec.engine_workers:
            actors.start(_load_own_engine, [(self.version,)] * actors.size, "sync").result()
        elif not self._is_delivered:
            arguments = [(spec, self.version, not self._has_delivered)] * actors.size
            self.sent_bytes = sum(actors.start(send_or_receive, arguments, "sync").result())
            self._has_delivered = self._is_delivered = True


def _load_own_engine(version: int) -> None:
    with process.phase("sync"):
        load_engine(process.held["trainer"], process.held["engine"], version)
