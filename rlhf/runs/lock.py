"""One controller for each run folder.

On a disk that is a file lock, which ends with its process. Object storage has none, so there the holder
proves that it lives by rewriting the file, and one that was only cut off can be replaced. It learns of that
from a second file, which is written once by whoever takes the lock, so that no late heartbeat overwrites it.
"""

import os
import secrets
import socket
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from models.errors import RunError, UserError
from models.files import storage
from rlhf.signals import repeating

BEAT_S = 3.0
SILENT_BEATS = 5  # after which a holder counts as dead


class LockLost(RunError):
    """Another run has taken the folder over, so nothing more may be written there."""


class Lock:
    def __init__(self, folder: Path) -> None:
        self._folder, self._path, self._owner_file = folder, folder / "run.lock", folder / "run.lock.owner"
        self._me = f"{socket.gethostname()} {os.getpid()} {secrets.token_hex(8)}"
        self._successor = ""

    def held(self) -> AbstractContextManager[None]:
        return self._at_a_url() if storage.is_remote(self._folder) else self._on_a_disk()

    def confirm(self) -> None:
        """Raise `LockLost` if another run has the folder, or `OSError` if the storage does not answer."""
        if not self._successor and (owner := _read(self._owner_file)) != self._me:
            self._successor = owner
        self.raise_if_lost()

    def raise_if_lost(self) -> None:
        """Like `confirm`, but by what the last heartbeat has seen, so it never waits for the storage."""
        if self._successor:
            raise LockLost(
                f"run.dir: another run{_named(self._successor)} took {self._folder} over, "
                "so this one has stopped"
            )

    @contextmanager
    def _on_a_disk(self) -> Iterator[None]:
        try:
            acquired = FileLock(self._path).acquire(blocking=False)
        except Timeout:
            raise self._in_use(f" If its machine has died, delete {self._path}.") from None
        with acquired:
            self._owner_file.write_text(self._me)
            yield

    @contextmanager
    def _at_a_url(self) -> Iterator[None]:
        last_beat, deadline = _read(self._path), time.monotonic() + BEAT_S * SILENT_BEATS
        while last_beat and time.monotonic() < deadline:
            time.sleep(BEAT_S / 10)
            if _read(self._path) != last_beat:
                raise self._in_use()
        self._owner_file.write_text(self._me)
        self._beat()
        time.sleep(BEAT_S / 3)  # of two that start together, the later writer wins
        if _read(self._owner_file) != self._me:
            raise self._in_use()
        try:
            with repeating(self._beat, BEAT_S):
                yield
        finally:
            self._beat(is_last=True)

    def _beat(self, is_last: bool = False) -> None:
        """Storage that is away, or a lost lock, is reported by whatever else writes there."""
        with suppress(OSError, LockLost), storage.client_errors_as_os_errors():
            self.confirm()
            self._path.write_text("" if is_last else f"{self._me} {time.time()}")

    def _in_use(self, advice: str = "") -> UserError:
        return UserError(
            f"run.dir: another run is using {self._folder}{_named(_read(self._owner_file))}. "
            f"Stop it, or choose another folder.{advice}"
        )


def is_run_folder(folder: Path) -> bool:
    """Whether a run has ever locked it. Where a disk has no locks, filelock deletes its file afterwards."""
    return any((folder / name).exists() for name in ("run.lock", "run.lock.owner"))


@storage.client_errors_as_os_errors()
def _read(path: Path) -> str:
    """The file's line. At a URL it is fetched whole, since an opened file fails once it is rewritten."""
    try:
        content = path.fs.cat_file(path.path) if storage.is_remote(path) else path.read_bytes()  # type: ignore[attr-defined]
    except FileNotFoundError:
        return ""
    return content.decode().strip()


def _named(holder: str) -> str:
    return " (process {1} on {0})".format(*holder.split()) if holder else ""
