"""Processes on any node of a Ray cluster, each with a socket that ends in the controller.

They are started by a relay, a Ray driver of its own (`relay.py`). So they can be used before the controller
has joined Ray, and they outlive its connection, which ends whenever the workers are restarted.
"""

import json
import pickle
import socket
import subprocess
import sys
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from workers.settings import ClusterSettings

MESSAGE_BYTES = 1 << 16
_ENDING_S = 15
_RELAY = "import sys; sys.path.insert(0, sys.argv[1]); from workers.cluster.relay import serve; serve()"


class NodeLost(Exception):
    """A process could not be placed, or its node has fallen silent. What it was running is not to blame."""


class Order(NamedTuple):
    """What the relay is asked to start. With it come the process's socket and its lifeline."""

    starter: str
    arguments: tuple[Any, ...]
    resources: dict[str, float]
    directory: str
    cluster: ClusterSettings


class RemoteProcess:
    """Closing its lifeline ends it. The relay writes there how it has ended."""

    def __init__(self, own_socket: socket.socket, lifeline: socket.socket) -> None:
        self.socket, self._lifeline = own_socket, lifeline
        self._lifeline.settimeout(_ENDING_S)

    def end(self) -> int:
        """End it, with all that it has started, and return its exit status. Raises `NodeLost`."""
        report = {"lost": "its node, or Ray, does not answer"}
        with self._lifeline, suppress(OSError, ValueError):
            self._lifeline.shutdown(socket.SHUT_WR)
            report = json.loads(self._lifeline.recv(MESSAGE_BYTES))
        if "lost" in report:
            raise NodeLost(report["lost"])
        return int(report["status"])


class Nodes:
    """Starts processes where Ray finds these resources, spread over the nodes."""

    def __init__(self, cluster: ClusterSettings, resources: Mapping[str, float], output: int) -> None:
        self._cluster, self._resources, self._output = cluster, dict(resources), output
        self._start_relay()

    def start(self, starter: str, *arguments: Any) -> RemoteProcess:
        """A node calls `starter(*arguments, output)`, which is named as `module:name`.

        Like a `RemoteProcess`, its result must have a `socket` and `end()`.
        """
        if self._relay.poll() is not None:  # Ray ends a driver that has lost the cluster's head
            self.close()
            self._start_relay()
        order = Order(starter, arguments, self._resources, str(Path.cwd()), self._cluster)
        (ours, theirs), (lifeline, their_lifeline) = socket.socketpair(), socket.socketpair()
        with theirs, their_lifeline, suppress(OSError):  # a relay that has just died shows as a lost node
            socket.send_fds(self._orders, [pickle.dumps(order)], [theirs.fileno(), their_lifeline.fileno()])
        return RemoteProcess(ours, lifeline)

    def close(self) -> None:
        """Ray ends the processes that are left, since their driver is gone."""
        self._orders.close()
        self._relay.kill()
        self._relay.wait()

    def _start_relay(self) -> None:
        self._orders, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            self._relay = subprocess.Popen(
                [sys.executable, "-P", "-c", _RELAY, str(Path(__file__).resolve().parents[2])],
                stdin=theirs.fileno(),
                stdout=self._output,
                stderr=self._output,
                process_group=0,
            )
