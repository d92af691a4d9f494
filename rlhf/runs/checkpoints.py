"""A checkpoint's folder: the controller's state, the model's description, and each trained role's files."""

import hashlib
import json
import re
import zlib
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from functools import cache
from pathlib import Path
from typing import Any

import torch

from models.errors import UserError
from models.families.stored import trainers_weights, write_export
from models.files import adapters, hub, storage
from models.files.export import add_transformers_4_names, drop_base, named_base
from models.files.language_model import is_multimodal
from models.files.source import locate, read_config
from models.files.weights import fingerprint, stored_tensor
from rlhf import console
from rlhf.config.run import RunSettings
from rlhf.config.schemas import BaseConfig
from rlhf.roles.policy import Policy
from rlhf.runs import files
from rlhf.runs.identity import COMMITS, with_earlier_defaults
from rlhf.runs.step import Progress
from workers.training.checkpoint_files import read_frozen_names
from workers.training.checkpoint_format_1 import open_state

FORMAT_VERSION = 3
DESCRIPTION = "description"  # config and tokenizer
CARRIED = "carried.json"  # the samples that wait for later steps, if there are any
STATE = "state.json"  # written last

type Checksums = dict[str, list[int]]  # a file's name -> [its size, its CRC-32]
type Map = Callable[[Callable[[Path], Any], Sequence[Path]], Iterable[Any]]


class Damaged(UserError):
    """A checkpoint's files are not those that were written."""


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    progress: Progress
    identity: dict[str, Any]
    checksums: Checksums
    started: datetime  # when the run began, by its own clock

    @staticmethod
    def read(path: Path) -> "Checkpoint":
        try:
            state = json.loads((path / STATE).read_bytes())
            if state["format"] > FORMAT_VERSION:
                raise UserError(f"{path} has format {state['format']}, which needs a newer release")
            if state.pop("crc32") != _crc_of(state):
                raise ValueError("its content has changed")
            if not all(map(storage.is_inside, state["files"])):
                raise ValueError("it names files outside the checkpoint")
            if "started" in state:
                started = datetime.fromisoformat(state["started"])
            else:  # format 1 has no time
                started = datetime.fromtimestamp((path / STATE).stat().st_mtime)
            carried = (path / CARRIED).read_bytes if CARRIED in state["files"] else None
            progress = Progress(**state["progress"], carried=carried)
            return Checkpoint(path, progress, state["identity"], state["files"], started)
        except (OSError, ValueError, KeyError, TypeError) as error:
            if storage.is_remote(path) and isinstance(error, OSError) and (path / STATE).exists():
                raise  # the storage has failed, and not the checkpoint
            raise Damaged(f"{path} is no whole checkpoint: cannot read {STATE}: {error}") from None

    def seal(self) -> None:
        """Write its state, which makes a checkpoint of a folder that holds everything else."""
        counts = {name: value for name, value in vars(self.progress).items() if name != "carried"}
        state = {"format": FORMAT_VERSION, "progress": counts, "identity": self.identity}
        state |= {"files": self.checksums, "started": self.started.isoformat()}
        (self.path / STATE).write_text(json.dumps(state | {"crc32": _crc_of(state)}, indent=1))

    def verify(self, spread: Map = map, only: tuple[str, ...] = ("",)) -> None:
        """Compare the files whose names begin with one of `only` with their checksums."""
        names = [name for name in self.checksums if name.startswith(only)]
        for name, found in zip(names, spread(checksum, [self.path / name for name in names]), strict=True):
            if found != self.checksums[name]:
                raise Damaged(f"{self.path} is damaged: {name} {'has changed' if found else 'is missing'}")

    def pin_models(self) -> None:
        """From now on, the name of each of its models on the hub stands for the commit that the run had."""
        commits = self.identity.get(COMMITS, {}).items()
        hub.COMMITS.update((name, commit) for name, commit in commits if re.fullmatch("[0-9a-f]{40}", commit))

    @property
    def run(self) -> Path | None:
        """The run folder that it lies in, unless it has been taken out."""
        return self.path.parent.parent if self.path.parent.name == "checkpoints" else None

    def has(self, role: str) -> bool:
        return any(name.startswith(f"{role}/") for name in self.checksums)


def checksum(path: Path) -> list[int] | None:
    try:
        with storage.client_errors_as_os_errors(), path.open("rb") as file:
            crc = 0
            while block := file.read(2**24):
                crc = zlib.crc32(block, crc)
            return [file.tell(), crc]
    except FileNotFoundError:
        return None


def _crc_of(state: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(state, sort_keys=True).encode())


def saved_in(folder: Path) -> list[Path]:
    """The checkpoints in a folder, oldest first. At a URL, one without its state was never finished."""
    paths = files.by_step(folder).values()
    return [path for path in paths if not storage.is_remote(path) or (path / STATE).exists()]


def find(name: str | Path, key: str) -> Checkpoint:
    """The checkpoint at this path or URL, or the newest of the run there."""
    path = storage.path_of(name, key)
    newest = (saved_in(path / "checkpoints") or saved_in(path))[-1:]
    if not newest and not (path / STATE).exists():
        raise UserError(f"{key}: {path} is neither a checkpoint nor a run folder with one")
    return Checkpoint.read(newest[0] if newest else path)


def newest_of(run_dir: str | Path | None) -> Checkpoint | None:
    """The run's newest checkpoint whose state can be read."""
    with files.refusing(f"run.dir: cannot read {run_dir}"):
        saved = saved_in(storage.path_of(run_dir, "run.dir") / "checkpoints") if run_dir else []
        for path in reversed(saved):
            with suppress(Damaged):  # the resume reports it
                return Checkpoint.read(path)
    return None


def to_resume(settings: RunSettings) -> Checkpoint | None:
    """The checkpoint that a launch with these settings goes on from."""
    own = newest_of(settings.dir)
    return own or (find(settings.resume_from, "run.resume_from") if settings.resume_from else None)


def as_begun[Config: BaseConfig](config: Config, weights: bool) -> tuple[Config, Policy]:
    """The settings and the policy as the run began with them: its defaults, commits on the hub and date.

    Call this before any other model is opened, since it pins those too.
    """
    if checkpoint := to_resume(config.run):
        checkpoint.pin_models()
        config = with_earlier_defaults(config, checkpoint.identity) if config.trains else config
    started = checkpoint.started if checkpoint else None
    return config, Policy.open(config.model, weights, config.run.seed, started)


@storage.client_errors_as_os_errors()
def export(checkpoint: str | Path, out: str | Path) -> None:
    """Write a checkpoint's model in Hugging Face format. It needs no cluster or GPU, and a few GiB."""
    source, target = find(checkpoint, "CHECKPOINT"), files.vacant(out, "OUT")
    source.verify(only=("actor/", f"{DESCRIPTION}/"))
    with (storage.uploading if storage.is_remote(target) else files.publishing)(target) as folder:
        for name in source.checksums:
            if name.startswith(f"{DESCRIPTION}/"):
                storage.copy_file(source.path / name, folder / name.removeprefix(f"{DESCRIPTION}/"))
        add_transformers_4_names(folder)  # which earlier releases did not write
        config, adapter = read_config(folder, {}, "CHECKPOINT"), adapters.read_description(folder)
        dtype = getattr(torch, json.loads((folder / "config.json").read_bytes())["dtype"])
        stored = open_state(source.path / "actor").weights(dtype)
        named = named_base(folder)
        base = cache(lambda: _base_folder(source, _base_of(adapter) if adapter else str(named)))
        if not named or not (adapter or is_multimodal(folder) or _can_open(base)):
            drop_base(folder)
        if adapter is None:
            write_export(folder, stored, config, base)
            return
        trained = dict(stored)
        adapters.write_adapter(folder, trained.items())
        if adapters.SOFT_PROMPT not in trained:
            tensors, names = trainers_weights(config, base()), read_frozen_names(source.path / "actor")
            frozen = ((name, stored_tensor(tensors, name, base())[()]) for name in names)
            write_export(folder, adapters.merged(frozen, trained, adapter, dtype), config, base)


def _can_open(base: Callable[[], Path]) -> bool:
    """What was trained is worth exporting even without the weights that were not."""
    try:
        base()
    except UserError as error:
        console.warn(
            f"the export lacks the weights that were not trained, such as a prediction head: {error}"
        )
        return False
    return True


def as_model(folder: Path) -> Path:
    """The folder itself, or for a checkpoint its export in its run's `exports/`, which is made if need be."""
    if not (folder / STATE).exists():
        return folder
    if not (run := Checkpoint.read(folder).run):
        raise UserError(f"{folder} lies in no run folder. Make a model of it with rlhf export")
    if not ((target := run / "exports" / folder.name) / storage.WHOLE_MODEL).exists():
        try:
            with console.working(f"Exporting {folder.name} to {target}"):
                export(folder, target)
        except OSError as error:
            raise UserError(f"cannot write {target}: {error}. Use rlhf export, and give model.path") from None
    return target


def _base_of(adapter: dict[str, Any]) -> str:
    name, commit = adapter["base_model_name_or_path"], adapter.get("revision")
    return f"{name}@{commit}" if commit else name


def config_fingerprint(folder: Path) -> str:
    """Release 0.1's fingerprint of a model whose shards are not called `model*`."""
    return hashlib.sha256((folder / "config.json").read_bytes()).hexdigest()


def _base_folder(checkpoint: Checkpoint, path: str) -> Path:
    """The model that the run began with, which has the weights that were not trained."""
    if storage.is_url(path) and not path.startswith(("s3://", "gs://")):  # any host could be named
        raise UserError(
            f"the checkpoint names its base model as {path}, and only s3:// and gs:// are followed"
        )
    folder = locate(path, "the checkpoint's base model")
    if checkpoint.identity["model.path"] not in (
        f"sha256:{x(folder)}" for x in (fingerprint, config_fingerprint)
    ):
        raise UserError(f"{path} has changed since the run began with it; put that model back")
    return folder
