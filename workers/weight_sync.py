"""The actor's weights on their way from the trainer ranks to the engines, under version numbers."""

from typing import TYPE_CHECKING

from workers.cluster import process
from workers.cluster.actors import Actors, Pending

if TYPE_CHECKING:
    from workers.rollout.engine import Engine
    from workers.training.rank import TrainerRank


class WeightSync:
    def __init__(self, actors: Actors) -> None:
        self._actors = actors
        self.version = 0

    def publish(self, version: int) -> None:
        """Give the actor's present weights this number. Whatever changes them must be followed by this.

        Nothing is sent yet. An engine that shares the trainers' device would lose the weights again to a
        checkpoint or an export.
        """
        self.version = version

    def deliver(self) -> Pending:
        """Load the published weights into the engines, unless they already have this version."""
        return self._actors.start(_load_own_engine, [(self.version,)] * self._actors.size, "sync")


def load_engine(trainer: "TrainerRank", engine: "Engine", version: int) -> None:
    """One rank's part of a delivery. Every rank must call it."""
    if engine.version == version:
        return
    with trainer.colocation.held_by("actor"):
        trainer.colocation.make_room_for_engine(keep="actor")
        engine.load(trainer.whole_tensors("actor"))
    trainer.colocation.make_room_for_engine()
    engine.wake(version)


def _load_own_engine(version: int) -> None:
    with process.phase("sync"):
        load_engine(process.held["trainer"], process.held["engine"], version)
