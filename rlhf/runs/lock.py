"""One controller for each run folder.

On one machine the kernel's lock decides, and it ends with its process. Between machines such locks may
be absent or outlive a node, so there, and at a URL, the holder proves that it lives by rewriting the file.
"""

import os
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from models.errors import UserError
from models.files import storage

BEAT_S = 3.0
SILENT_BEATS = 5  # after which a holder on another machine counts as dead


@contextmanager
def holding(path: Path) -> Iterator[None]:
    host = socket.gethostname()
    holder = _read(path) if path.exists() else ""
    if storage.is_remote(path):
        if holder.strip():
            _require_silence(path, holder)
        with _beating(path):
            yield
        return
    if holder.strip() and holder.split()[0] != host:
        _require_silence(path, holder)
        path.unlink()  # and with it any lock that the dead node left
    with ExitStack() as stack:
        try:
            stack.enter_context(FileLock(path, blocking=False, preserve_lock_file=True))
        except Timeout:
            raise _in_use(path, holder) from None
        except OSError:  # a file system without locks, where only the process id is left to go by
            if holder.split()[:1] == [host] and Path("/proc", holder.split()[1]).exists():
                raise _in_use(path, holder) from None
            path.touch()
        stack.enter_context(_beating(path))
        yield


def _read(path: Path) -> str:
    """The holder's line. At a URL it is fetched whole, since an opened file fails once it is rewritten."""
    if storage.is_remote(path):
        return path.fs.cat_file(path.path).decode()  # type: ignore[attr-defined]
    return path.read_text()


def _require_silence(path: Path, holder: str) -> None:
    deadline = time.monotonic() + BEAT_S * SILENT_BEATS
    while time.monotonic() < deadline:
        time.sleep(BEAT_S / 10)
        if _read(path) != holder:
            raise _in_use(path, holder)


@contextmanager
def _beating(path: Path) -> Iterator[None]:
    released = threading.Event()
    me = f"{socket.gethostname()} {os.getpid()} "

    def write(text: str) -> None:
        # A full disk, or storage that is away, is reported by whatever else writes there.
        with suppress(OSError), storage.client_errors_as_os_errors():
            if storage.is_remote(path):
                path.write_text(text)
                return
            with path.open("r+") as file:  # in place, so that no reader finds it empty
                file.write(text.ljust(320))

    def keep_beating() -> None:
        while not released.wait(BEAT_S):
            write(f"{me}{time.time()}")

    if storage.is_remote(path):
        storage.write_files(path.parent, {path.name: f"{me}{time.time()}".encode()})
        time.sleep(BEAT_S / 3)  # of two that start together, the later writer wins
        if not (holder := _read(path)).startswith(me):
            raise _in_use(path, holder)
    write(f"{me}{time.time()}")
    heart = threading.Thread(target=keep_beating, daemon=True)
    heart.start()
    try:
        yield
    finally:
        released.set()
        heart.join()
        write("")


def _in_use(path: Path, holder: str) -> UserError:
    who = " (process {1} on {0})".format(*holder.split()) if holder.strip() else ""
    return UserError(f"run.dir: another run is using {path.parent}{who}. Stop it, or choose another folder.")
