"""One process of the pool, as the controller sees it.

Pools built on multiprocessing, Pebble among them, either fork the controller with its threads or import its
main module again in every process. These start as fresh interpreters.
"""

import os
import pickle
import socket
import struct
import sys
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import cached_property
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from rlhf.plugins.placement import LocalProcess, Placement
from rlhf.plugins.reaper import describe_ending
from rlhf.plugins.runner import Failure, Source, Start
from workers.cluster.nodes import NodeLost, Nodes

LOG_BYTES = 4 << 20


class PluginProcess:
    def __init__(
        self, sources: Sequence[Source], placement: Placement, output: int, nodes: Nodes | None = None
    ) -> None:
        """It runs on one of the `nodes`, or else on this machine."""
        self._section, python, debug = placement.section, placement.python, placement.debug
        self._process = (
            nodes.start(f"{LocalProcess.__module__}:LocalProcess", self._section, python)
            if nodes
            else LocalProcess(self._section, python, None if debug else output)
        )
        self._socket = self._process.socket
        self._socket.setblocking(True)
        frozen_in_mid_message = struct.pack("ll", 60, 0)
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, frozen_in_mid_message)
        self.connection = Connection(os.dup(self._socket.fileno()))
        self._sender = ThreadPoolExecutor(1)
        path = [] if python else sys.path
        self.send(Start(sources, path, placement.digests(), bool(nodes), os.getpid() if debug else None))

    def send(self, message: Any) -> None:
        """Never waits, though the process may be stuck. If it is gone, the next `receive` says so."""
        content = pickle.dumps(message)
        with suppress(RuntimeError):  # it has been ended
            self._sender.submit(self.connection.send_bytes, content)

    def receive(self) -> Any:
        """The next message, or a `Failure` if the process has ended."""
        try:
            return self.connection.recv()
        except (EOFError, OSError):
            return self.end()

    def end(self) -> Failure:
        """End it, with all that it has started. Returns how it ended: in an outage if its node is lost."""
        return self._ending

    @cached_property
    def _ending(self) -> Failure:
        with self._socket, self.connection:
            self._socket.shutdown(socket.SHUT_RDWR)
            self._sender.shutdown(cancel_futures=True)
        try:
            self.status = self._process.end()
        except NodeLost as error:
            return Failure(f"{self._section}.resources: {error}", outage=True)
        return Failure(f"the function's process ended with {describe_ending(self.status)}")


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
