"""A checkpoint's folder: the controller's state, the model's description, and each trained role's files."""

import json
import shutil
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

import torch

from models.errors import UserError
from models.files import adapters
from models.files.export import add_transformers_4_names
from models.files.source import locate
from models.files.weights import open_weights, stored_tensor, write_weights
from rlhf.roles.policy import fingerprint
from rlhf.runs import files
from rlhf.runs.step import Progress

FORMAT_VERSION = 1
DESCRIPTION = "description"  # config and tokenizer
_STATE = "state.json"

type Map = Callable[[Callable[[Path], Any], Sequence[Path]], Iterable[Any]]


class Damaged(UserError):
    """A checkpoint's files are not those that were written."""


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    progress: Progress
    identity: dict[str, Any]
    checksums: dict[str, Any]  # a file's name -> [its size, its CRC-32]
    started: datetime  # when the run began, by its own clock

    @staticmethod
    def read(path: Path) -> "Checkpoint":
        try:
            state = json.loads((path / _STATE).read_bytes())
            if state["format"] > FORMAT_VERSION:
                raise UserError(f"{path} has format {state['format']}, which needs a newer release")
            if state.pop("crc32") != _crc_of(state):
                raise ValueError("its content has changed")
            saved = datetime.fromtimestamp(
                (path / _STATE).stat().st_mtime
            )  # the first release stored no time
            started = datetime.fromisoformat(state["started"]) if "started" in state else saved
            return Checkpoint(path, Progress(**state["progress"]), state["identity"], state["files"], started)
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise Damaged(f"{path} is no whole checkpoint: cannot read {_STATE}: {error}") from None

    def verify(self, spread: Map = map, only: tuple[str, ...] = ("",)) -> None:
        """Compare the files whose names begin with one of `only` with their checksums."""
        names = [name for name in self.checksums if name.startswith(only)]
        for name, found in zip(names, spread(checksum, [self.path / name for name in names]), strict=True):
            if found != self.checksums[name]:
                raise Damaged(f"{self.path} is damaged: {name} {'has changed' if found else 'is missing'}")

    def has(self, role: str) -> bool:
        return any(name.startswith(f"{role}/") for name in self.checksums)


def seal(folder: Path, progress: Progress, identity: dict[str, Any], started: datetime, spread: Map) -> None:
    """Make a checkpoint of a folder that holds everything else."""
    paths = sorted(path for path in folder.rglob("*") if path.is_file())
    sums = {
        str(path.relative_to(folder)): each for path, each in zip(paths, spread(checksum, paths), strict=True)
    }
    if unread := [name for name, each in sums.items() if each is None]:
        raise OSError(f"a worker cannot read {folder / unread[0]} back")
    state = {"format": FORMAT_VERSION, "progress": asdict(progress), "identity": identity, "files": sums}
    state["started"] = started.isoformat()
    (folder / _STATE).write_text(json.dumps(state | {"crc32": _crc_of(state)}, indent=1))


def checksum(path: Path) -> list[int] | None:
    try:
        with path.open("rb") as file:
            crc = 0
            while block := file.read(2**24):
                crc = zlib.crc32(block, crc)
            return [file.tell(), crc]
    except FileNotFoundError:
        return None


def _crc_of(state: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(state, sort_keys=True).encode())


def find(path: Path, key: str) -> Checkpoint:
    """The checkpoint at this path, or the newest of the run there."""
    path = path.expanduser().resolve()
    newest = list((files.by_step(path / "checkpoints") or files.by_step(path)).values())[-1:]
    if not newest and not (path / _STATE).exists():
        raise UserError(f"{key}: {path} is neither a checkpoint nor a run folder with one")
    return Checkpoint.read(newest[0] if newest else path)


def start_time(run_dir: str | None) -> datetime:
    """When the run in this folder began, or now for a new run.

    A chat template that prints the date is told this time, so that a resumed run has the same prompts.
    """
    saved = files.by_step(Path(run_dir).expanduser() / "checkpoints") if run_dir else {}
    for path in reversed(saved.values()):
        with suppress(Damaged):  # the resume reports it
            return Checkpoint.read(path).started
    return datetime.now()


def export(checkpoint: str | Path, out: str | Path) -> None:
    """Write a checkpoint's model in Hugging Face format. It needs no cluster or GPU, and a few GiB."""
    from workers.training.checkpoint_weights import read_frozen_names, read_weights

    source, target = find(Path(checkpoint), "CHECKPOINT"), files.vacant(out, "OUT")
    source.verify(only=("actor/", f"{DESCRIPTION}/"))
    with files.publishing(target) as folder:
        shutil.copytree(source.path / DESCRIPTION, folder, dirs_exist_ok=True, copy_function=shutil.copyfile)
        add_transformers_4_names(folder)  # the first release's checkpoints lack them
        dtype = getattr(torch, json.loads((folder / "config.json").read_bytes())["dtype"])
        stored, adapter = read_weights(source.path / "actor", dtype), adapters.read_description(folder)
        if adapter is None:
            write_weights(folder, stored)
            return
        trained = dict(stored)
        adapters.write_adapter(folder, trained.items())
        if adapters.SOFT_PROMPT not in trained:
            base = _base_weights(
                source, adapter["base_model_name_or_path"], read_frozen_names(source.path / "actor")
            )
            write_weights(folder, adapters.merged(base, trained, adapter, dtype))


def _base_weights(checkpoint: Checkpoint, path: str, names: list[str]) -> Iterator[tuple[str, torch.Tensor]]:
    folder = locate(path, "the adapter's base model")
    if checkpoint.identity["model.path"] != f"sha256:{fingerprint(folder)}":
        raise UserError(f"{path} has changed since the adapter was trained on it; put that model back")
    tensors = open_weights(folder)
    return ((name, stored_tensor(tensors, name, folder)[(slice(None),)]) for name in names)
