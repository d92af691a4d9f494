"""One controller for each run folder.

On one machine the kernel's lock decides, and it ends with its process. Between machines such locks may
be absent or outlive a node, so there, and at a URL, the holder proves that it lives by rewriting the file.
A holder that was only cut off can therefore be replaced. It learns of that from a second file, which is
written once by whoever takes the lock, so that no late heartbeat can overwrite it.
"""

import os
import secrets
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from models.errors import RunError, UserError
from models.files import storage

BEAT_S = 3.0
SILENT_BEATS = 5  # after which a holder on another machine counts as dead


class LockLost(RunError):
    """Another run has taken the folder over, so nothing more may be written there."""


class Lock:
    def __init__(self, path: Path) -> None:
        self._path, self._owner_file = path, path.with_name(f"{path.name}.owner")
        self._me = f"{socket.gethostname()} {os.getpid()} {secrets.token_hex(8)}"
        self._successor = ""

    @contextmanager
    def held(self) -> Iterator[None]:
        holder = _read(self._path)
        with ExitStack() as stack:
            if not storage.is_remote(self._path):
                stack.enter_context(self._of_the_kernel(holder))
            elif holder:
                self._require_silence(holder)
            storage.write_files(self._path.parent, {self._owner_file.name: self._me.encode()})
            self._write(f"{self._me} {time.time()}")
            if storage.is_remote(self._path):
                time.sleep(BEAT_S / 3)  # of two that start together, the later writer wins
                if (owner := _read(self._owner_file)) != self._me:
                    raise self._in_use(owner)
            stack.enter_context(self._beating())
            yield

    def confirm(self) -> None:
        """Call this before writing. Raises `LockLost`, or `OSError` if the storage does not answer."""
        if not self._successor and (owner := _read(self._owner_file)) != self._me:
            self._successor = owner
        self.raise_if_lost()

    def raise_if_lost(self) -> None:
        """Like `confirm`, but by what the last heartbeat has seen, so it never waits for the storage."""
        if self._successor:
            raise LockLost(
                f"run.dir: another run{_named(self._successor)} took {self._path.parent} over while this "
                "one could not reach it, so this one has stopped"
            )

    @contextmanager
    def _of_the_kernel(self, holder: str) -> Iterator[None]:
        is_here = holder.split()[:1] == [socket.gethostname()]
        if holder and not is_here:
            self._require_silence(holder)
            self._path.unlink()  # and with it any lock that the dead node left
        with ExitStack() as stack:
            try:
                stack.enter_context(FileLock(self._path, blocking=False, preserve_lock_file=True))
            except Timeout:
                raise self._in_use(holder) from None
            except OSError:  # a file system without locks, where only the process id is left to go by
                if is_here and Path("/proc", holder.split()[1]).exists():
                    raise self._in_use(holder) from None
                self._path.touch()
            yield

    def _require_silence(self, holder: str) -> None:
        deadline = time.monotonic() + BEAT_S * SILENT_BEATS
        while time.monotonic() < deadline:
            time.sleep(BEAT_S / 10)
            if _read(self._path) != holder:
                raise self._in_use(holder)

    @contextmanager
    def _beating(self) -> Iterator[None]:
        released = threading.Event()

        def write(text: str) -> None:
            # A full disk, storage that is away or a lost lock is reported by whatever else writes there.
            with suppress(OSError, LockLost):
                self.confirm()
                self._write(text)

        def keep_beating() -> None:
            while not released.wait(BEAT_S):
                write(f"{self._me} {time.time()}")

        (heart := threading.Thread(target=keep_beating, daemon=True)).start()
        try:
            yield
        finally:
            released.set()
            heart.join()
            write("")

    @storage.client_errors_as_os_errors()
    def _write(self, text: str) -> None:
        if storage.is_remote(self._path):
            self._path.write_text(text)
            return
        with self._path.open("r+") as file:  # in place, so that no reader finds it empty
            file.write(text.ljust(320))

    def _in_use(self, holder: str) -> UserError:
        return UserError(
            f"run.dir: another run is using {self._path.parent}{_named(holder)}. "
            "Stop it, or choose another folder."
        )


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
