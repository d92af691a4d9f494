"""One live run in a folder.

On one machine the kernel's lock decides, and it ends with its process. Between machines such locks may
be absent or outlive a node, so there the holder proves that it lives by rewriting the file.
"""

import fcntl
import os
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from models.errors import UserError

BEAT_S = 3.0
SILENT_BEATS = 5  # after which a holder on another machine counts as dead


@contextmanager
def holding(path: Path) -> Iterator[None]:
    host = socket.gethostname()
    holder = path.read_text() if path.exists() else ""
    if holder.strip() and holder.split()[0] != host:
        deadline = time.monotonic() + BEAT_S * SILENT_BEATS
        while time.monotonic() < deadline:
            time.sleep(BEAT_S / 10)
            if path.read_text() != holder:
                raise _in_use(path, holder)
        path.unlink()  # and with it any lock that the dead node left

    with path.open("r+b" if path.exists() else "w+b", buffering=0) as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise _in_use(path, holder) from None
        except OSError:  # a file system without locks, where only the process id is left to go by
            if holder.split()[:1] == [host] and Path("/proc", holder.split()[1]).exists():
                raise _in_use(path, holder) from None

        def beat() -> None:
            with suppress(OSError):  # a full disk is reported by whatever fills it
                os.pwrite(file.fileno(), f"{host} {os.getpid()} {time.time()}".ljust(320).encode(), 0)
                os.fsync(file.fileno())

        def keep_beating() -> None:
            while not released.wait(BEAT_S):
                beat()

        beat()
        released = threading.Event()
        heart = threading.Thread(target=keep_beating, daemon=True)
        heart.start()
        try:
            yield
        finally:
            released.set()
            heart.join()
            file.truncate(0)


def _in_use(path: Path, holder: str) -> UserError:
    who = " (process {1} on {0})".format(*holder.split()) if holder.strip() else ""
    return UserError(f"run.dir: another run is using {path.parent}{who}. Stop it, or choose another folder.")
