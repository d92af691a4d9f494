"""The local copy of a run folder that lives at a URL. Object storage cannot append, so logs grow here."""

import secrets
import shutil
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from models.files import storage
from rlhf.runs.lock import LockLost
from rlhf.signals import repeating

PUSH_EVERY_S = 30.0
# Entries whose names begin with one of these are only at the URL.
_LEFT_OUT = (
    "batches/",
    "checkpoints/",
    "exports/",
    "model/",
    "best/",
    "run.lock",
    "report.html",
    "trace_step_",
)


class Mirror:
    def __init__(self, remote: Path, before_push: Callable[[], None]) -> None:
        # Each launch has a copy of its own, since the one that it replaces may still be running.
        self.local = storage.cache_for("runs", remote) / secrets.token_hex(4) / (remote.name or "run")
        self._remote, self._before_push = remote, before_push
        self._pushed: dict[str, tuple[int, int]] = {}
        self._lock = threading.Lock()

    @contextmanager
    def kept(self) -> Iterator[None]:
        """Download the folder, and upload its changes now and then. After a failure the copy stays."""
        shutil.rmtree(storage.cache_for("runs", self._remote), ignore_errors=True)
        self.local.mkdir(parents=True)
        for name, path in storage.files_in(self._remote).items():
            if not name.startswith(_LEFT_OUT):
                storage.copy_file(path, self.local / name)
        self._pushed = self._versions()
        try:
            with repeating(self._try_to_push, PUSH_EVERY_S):
                yield
        except BaseException:
            self._try_to_push()
            raise
        self.push()
        with self._lock:
            shutil.rmtree(self.local, ignore_errors=True)
            self._pushed = {}

    def _try_to_push(self) -> None:
        with suppress(OSError, LockLost):  # a checkpoint pushes too, and reports the fault
            self.push()

    def push(self) -> None:
        with self._lock, storage.client_errors_as_os_errors():
            self._before_push()
            versions = self._versions()
            for name in self._pushed.keys() - versions.keys():
                (self._remote / name).unlink(missing_ok=True)
                del self._pushed[name]
            for name, version in versions.items():
                if self._pushed.get(name) != version and (self.local / name).exists():
                    storage.copy_file(self.local / name, self._remote / name)
                    self._pushed[name] = version

    def _versions(self) -> dict[str, tuple[int, int]]:
        """Each local file's size and time of change."""
        versions = {}
        for name, path in storage.files_in(self.local).items():
            with suppress(FileNotFoundError):
                status = path.stat()
                versions[name] = status.st_size, status.st_mtime_ns
        return {name: each for name, each in versions.items() if not name.endswith(".partial")}
