"""Giving every node the very models that the controller has opened."""

from collections.abc import Iterable, Sequence

from models.errors import UserError
from models.files import hub
from models.files.source import used_files
from models.files.weights import fingerprint
from workers.cluster.actors import Actors
from workers.cluster.placement import Seat
from workers.spec import Role


def provide_models(actors: Actors, roles: Iterable[Role]) -> None:
    """One rank of each node downloads what the node lacks, and compares its copy with the controller's."""
    ranks = list({seat.node: rank for rank, seat in enumerate(actors.seats)}.values())
    for role in {role.folder: role for role in roles}.values():
        files = used_files(role.folder) if hub.is_snapshot(role.folder, role.path) else []
        arguments = (role, files, fingerprint(role.folder))
        actors.start(_provide, [arguments] * len(ranks), ranks=ranks).result()


def _provide(role: Role, from_hub: Sequence[str], expected: str) -> None:
    try:
        folder = role.local_folder()
        if from_hub:
            hub.complete(folder, role.path, role.key, from_hub)
        if not (folder / "config.json").exists() or fingerprint(folder) != expected:
            raise UserError(f"{role.key}: {folder} holds another model than on the controller's node")
    except UserError as error:
        raise UserError(f"on the node {Seat.here()}: {error}") from None
