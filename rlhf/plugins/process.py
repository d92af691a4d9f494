"""One process of the pool, as the controller sees it.

Pools built on multiprocessing, Pebble among them, either fork the controller with its threads or import its
main module again in every process. These start as fresh interpreters.
"""

import os
import pickle
import signal
import socket
import struct
import subprocess
import sys
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from rlhf.packages import ROOT
from rlhf.plugins.reaper import describe_ending
from rlhf.plugins.runner import Failure, Source, Start

LOG_BYTES = 4 << 20
_ENDING_S = 10
_SERVE = (
    "import sys; sys.path.insert(0, sys.argv[1]); "
    "from rlhf.plugins.runner import serve; serve(*map(int, sys.argv[2:]))"
)


class PluginProcess:
    def __init__(self, sources: Sequence[Source], output: int | None) -> None:
        """Without an `output` it shares the controller's terminal, so that `breakpoint()` works."""
        self._socket, theirs = socket.socketpair()
        self._socket.setblocking(True)
        frozen_in_mid_message = struct.pack("ll", 60, 0)
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, frozen_in_mid_message)
        self._lifeline, their_lifeline = socket.socketpair()
        with theirs, their_lifeline:
            descriptors = [theirs.fileno(), their_lifeline.fileno()]
            self._reaper = subprocess.Popen(
                [sys.executable, "-u", "-P", "-c", _SERVE, str(ROOT), *map(str, descriptors)],
                stdin=None if output is None else subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                pass_fds=descriptors,
                process_group=None if output is None else 0,
            )
        self.connection = Connection(os.dup(self._socket.fileno()))
        self._sender = ThreadPoolExecutor(1)
        self.send(Start(sources, [str(Path.cwd()), *sys.path], os.getpid() if output is None else None))

    def send(self, message: Any) -> None:
        """Never waits, though the process may be stuck. If it is gone, the next `receive` says so."""
        content = pickle.dumps(message)
        with suppress(RuntimeError):  # it has been killed
            self._sender.submit(self.connection.send_bytes, content)

    def receive(self) -> Any:
        """The next message, or a `Failure` if the process has ended."""
        try:
            return self.connection.recv()
        except (EOFError, OSError):
            with suppress(subprocess.TimeoutExpired):
                self._reaper.wait(_ENDING_S)
            return Failure(f"the function's process ended with {describe_ending(self._reaper.returncode)}")

    def kill(self) -> None:
        """End it, with everything that it has started."""
        with self._lifeline:
            self._lifeline.shutdown(socket.SHUT_RDWR)
        try:
            self._reaper.wait(_ENDING_S)
        except subprocess.TimeoutExpired:
            with suppress(ProcessLookupError):  # on a terminal it has no group of its own
                os.killpg(self._reaper.pid, signal.SIGKILL)
            self._reaper.kill()
            self._reaper.wait()
        with self._socket, self.connection:
            self._socket.shutdown(socket.SHUT_RDWR)
            self._sender.shutdown(cancel_futures=True)


@contextmanager
def output_to(log: Path | None) -> Iterator[int]:
    """A descriptor that writes to `log`, or else to standard error. A full log becomes `log.1`."""
    if not log:
        yield 2
        return
    source, sink = os.pipe()

    def copy() -> None:
        with open(source, "rb", buffering=0) as pipe:  # noqa: PTH123
            while data := pipe.read(1 << 16):
                with suppress(OSError):  # a full disk must not block the functions that print
                    if log.exists() and log.stat().st_size + len(data) > LOG_BYTES:
                        log.replace(f"{log}.1")
                    with log.open("ab") as file:
                        file.write(data)

    log.parent.mkdir(parents=True, exist_ok=True)
    (copier := threading.Thread(target=copy, daemon=True)).start()
    try:
        yield sink
    finally:
        os.close(sink)
        copier.join(1)
