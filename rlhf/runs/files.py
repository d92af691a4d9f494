"""Writing so that a crash at any moment leaves the old or the new, never a part."""

import json
import os
import re
import secrets
import shutil
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import yaml
from pydantic_core import to_json

from models.errors import UserError
from models.files import storage
from rlhf.config.loading import ALL_KEYS, flatten
from rlhf.config.migrations import migrated

CHANGES = "changes.jsonl"  # what each resume has changed
INODE = "config.inode"  # that of `config.yaml`, which tells the original from a copy
_PARTIAL, _REPLACED = ".partial", ".replaced"


def new_run_dir() -> str:
    """The default of `run.dir`."""
    return f"runs/{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}"


@contextmanager
def refusing(text: str, cure: str = "") -> Iterator[None]:
    """A failure of the disk or the object storage in this block is a `UserError` that begins so."""
    try:
        with storage.client_errors_as_os_errors():
            yield
    except OSError as error:
        raise UserError(f"{text}: {error.strerror or error}{cure and '. '}{cure}") from None


def json_line(row: Mapping[str, Any]) -> str:
    """JSON has no NaN or infinity; they become null. This writes floats ten times faster than `json`."""
    return to_json(row, ensure_ascii=True, inf_nan_mode="null").decode() + "\n"


def read_settings(folder: Path) -> dict[str, Any]:
    """The settings of the folder's last launch, by dotted key. A setting that is a mapping stays one."""
    try:
        return migrated(flatten(yaml.safe_load((folder / "config.yaml").read_bytes()), whole=ALL_KEYS))
    except FileNotFoundError:
        return {}
    except (yaml.YAMLError, AttributeError):
        raise UserError(f"{folder / 'config.yaml'} holds no settings in YAML; mend or delete it") from None


def read_metrics(folder: Path) -> list[dict[str, Any]]:
    """Each step's metrics."""
    return read_lines(folder / "metrics.jsonl")


def read_lines(path: Path) -> list[dict[str, Any]]:
    """A file of JSON lines. A last one that is still being written, or never was finished, is left out."""
    try:
        lines = path.read_bytes().split(b"\n")[:-1]
    except FileNotFoundError:
        return []
    rows = []
    for number, line in enumerate(lines, 1):
        try:
            rows.append(json.loads(line))
        except ValueError:
            raise UserError(f"{path}: line {number} is not JSON; mend or delete that line") from None
    return rows


def by_step(folder: Path, suffix: str = "") -> dict[int, Path]:
    """The entries called `step_N`, in the order of N."""
    matches = ((re.fullmatch(rf"step_(\d+){suffix}", path.name), path) for path in folder.glob("step_*"))
    return dict(sorted((int(match[1]), path) for match, path in matches if match))


class StepFiles:
    """A folder with a file for each step. It knows their `sizes`, so that no step has to list it."""

    def __init__(self, folder: Path, suffix: str, step: int, write: Callable[[Path, bytes], object]) -> None:
        """Deletes the files after this step, which the run will make again."""
        self._folder, self._suffix, self._write = folder, suffix, write
        self.sizes = {number: path.stat().st_size for number, path in by_step(folder, suffix).items()}
        self.delete([number for number in self.sizes if number > step])

    def add(self, step: int, content: bytes) -> None:
        storage.make_folder(self._folder)
        self._write(self._path(step), content)
        self.sizes[step] = len(content)

    def delete(self, steps: list[int]) -> None:
        for step in steps:
            self._path(step).unlink(missing_ok=True)
            del self.sizes[step]

    def _path(self, step: int) -> Path:
        return self._folder / f"step_{step}{self._suffix}"


def vacant(path: str | Path, key: str) -> Path:
    """The path in full, if a new folder there would replace nothing."""
    target = storage.path_of(path, key)
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise UserError(f"{key}: {path} exists and is not an empty folder")
    return target


def write_lines(path: Path, rows: Iterable[Mapping[str, Any]]) -> None:
    write_atomically(path, "".join(map(json_line, rows)))


def write_atomically(path: Path, content: str | bytes) -> None:
    content = content.encode() if isinstance(content, str) else content
    if storage.is_remote(path):
        path.write_bytes(content)
        return
    partial = _beside(path, _PARTIAL)
    partial.write_bytes(content)
    flush(partial)
    partial.replace(path)


@contextmanager
def publishing(target: Path) -> Iterator[Path]:
    """An empty folder that becomes `target` once the block has ended well.

    Object storage cannot rename. There it is `target` itself, and the file written last marks it as whole.
    """
    if storage.is_remote(target):
        yield target
        return
    partial, replaced = _beside(target, _PARTIAL), _beside(target, _REPLACED)
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir(parents=True)
    try:
        yield partial
        for path in (*partial.rglob("*"), partial):
            flush(path)
        if target.exists():
            target.rename(replaced)
        partial.rename(target)
        flush(target.parent)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
    shutil.rmtree(replaced, ignore_errors=True)


def remove(folder: Path, mark: str) -> None:
    """A half-deleted folder never passes for a whole one: it is renamed first, or loses the file `mark`."""
    if storage.is_remote(folder):
        storage.delete(folder, first=mark)
    else:
        shutil.rmtree(folder.rename(_beside(folder, _PARTIAL)))


def move(folder: Path, target: Path, mark: str) -> None:
    """Give a folder another path, and replace what is there. The file `mark` says that it is whole."""
    if target.exists():
        remove(target, mark)
    if storage.is_remote(folder):
        storage.move(folder, target, mark)
    else:
        target.parent.mkdir(exist_ok=True)
        folder.rename(target)


def recover(folder: Path) -> None:
    """Clear up after a `publishing` or `remove` in this folder that was killed."""
    if storage.is_remote(folder):
        return
    for replaced in folder.glob(f".*{_REPLACED}"):
        target = replaced.with_name(replaced.name[1:].removesuffix(_REPLACED))
        if target.exists():
            shutil.rmtree(replaced)
        else:
            replaced.rename(target)
    for partial in folder.glob(f".*{_PARTIAL}"):
        shutil.rmtree(partial) if partial.is_dir() else partial.unlink()


def flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _beside(path: Path, suffix: str) -> Path:
    return path.with_name(f".{path.name}{suffix}")
