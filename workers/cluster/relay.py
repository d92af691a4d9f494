"""The Ray driver behind `Nodes`. For each process it starts an actor, and copies bytes to it and from it.

They travel in Ray's own calls, so no further port is opened, and the cluster's authentication covers them.
"""

import json
import os
import pickle
import queue
import select
import signal
import socket
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError

from models.errors import UserError
from workers.cluster.connection import Cluster, address_of, connect
from workers.cluster.nodes import MESSAGE_BYTES, NodeLost, Order

_START_S = 30  # even free resources take a moment to be granted, and an actor to start
_CLEARING_S = 5
_POLITE = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)


def _host_class() -> Any:
    # A local class travels by value. One that Ray had to import could come from a user's own `workers`.
    class Host:
        """The parent of one process."""

        def start(self, starter: str, arguments: tuple, variables: dict[str, str], directory: str) -> None:
            from pkgutil import resolve_name

            start = resolve_name(starter)
            os.environ.update(variables)
            with suppress(OSError):  # the process checks the files that it needs
                os.chdir(directory)
            self._output, output = os.pipe()
            self._process = start(*arguments, output)

        def write(self, data: bytes) -> None:
            with suppress(OSError):  # it has ended, which `read` reports
                self._process.socket.sendall(data)

        def read(self) -> tuple[bool, bytes]:
            """Whether the next bytes are for the log, and those bytes. There are none once it has ended."""
            data, connection = b"", self._process.socket
            if connection in select.select([connection, self._output], [], [])[0]:
                with suppress(ConnectionError):
                    data = connection.recv(MESSAGE_BYTES)
            if not data and select.select([self._output], [], [], 0)[0]:
                return True, os.read(self._output, MESSAGE_BYTES)
            return False, data

        def end(self) -> int:
            return self._process.end()

    return ray.remote(enable_task_events=False, max_concurrency=4)(Host)


def serve() -> None:
    """Carry out the orders on standard input, and end when it closes."""
    orders: queue.SimpleQueue[tuple[Order, list[int]]] = queue.SimpleQueue()

    def follow_the_controller() -> None:
        source = socket.socket(fileno=0)
        while (message := socket.recv_fds(source, MESSAGE_BYTES, 2))[0]:
            orders.put((pickle.loads(message[0]), message[1]))
        # The lifelines have closed too. Ray would kill the actors' children before those had cleared up.
        time.sleep(_CLEARING_S)
        os._exit(0)

    _in_thread(follow_the_controller)
    order, descriptors = orders.get()
    with ExitStack() as stack:
        try:
            if not address_of(order.cluster):
                raise UserError("a private Ray has no other nodes. Set cluster.address, or submit a Ray job")
            cluster = stack.enter_context(connect(order.cluster, workers=0))
        except UserError as error:
            os.write(descriptors[1], json.dumps({"lost": str(error)}).encode())
            return
        for number in _POLITE:  # a scheduler signals every process of a job, which wants to finish its step
            signal.signal(number, signal.SIG_IGN)
        host = _host_class()
        while True:
            _in_thread(_relay, host, cluster, order, *(socket.socket(fileno=each) for each in descriptors))
            order, descriptors = orders.get()


def _relay(host: Any, cluster: Cluster, order: Order, near: socket.socket, lifeline: socket.socket) -> None:
    """The life of one process. `near` is this end of the socket that the controller has for it."""
    others = dict(order.resources)
    devices = {"num_cpus": others.pop("CPU", 0), "num_gpus": others.pop("GPU", 0)}
    with near, lifeline, suppress(OSError):  # the controller may have stopped waiting for the report
        actor, report = None, dict[str, Any]()
        try:
            actor = host.options(**devices, resources=others, scheduling_strategy="SPREAD").remote()
            started = actor.start.remote(order.starter, order.arguments, cluster.environment, order.directory)
            _await_place(started, order, lifeline)
            _in_thread(_copy_to, actor, near)
            _in_thread(lambda: (lifeline.recv(1), actor.end.remote()))
            _copy_from(actor, near)
            report["status"] = ray.get(actor.end.remote())
        except RayTaskError as error:
            report["lost"] = f"a node cannot start it: {error.cause}"
        except RayError as error:
            report["lost"] = f"its node is lost: {str(error).splitlines()[0]}"
        except (NodeLost, ValueError) as error:  # Ray's word for resources that make no sense
            report["lost"] = str(error)
        lifeline.sendall(json.dumps(report).encode())
        if actor:
            ray.kill(actor)
        for each in near, lifeline:  # which also wakes the threads that read them
            with suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)


def _await_place(started: ray.ObjectRef, order: Order, lifeline: socket.socket) -> None:
    deadline = time.monotonic() + order.cluster.wait_s + _START_S
    while not ray.wait([started], timeout=0.2)[0]:
        if time.monotonic() > deadline or select.select([lifeline], [], [], 0)[0]:
            free = {name: ray.available_resources().get(name, 0) for name in order.resources}
            raise NodeLost(
                f"no node has the resources {order.resources} for another process; the cluster has {free} "
                "free. Ask for fewer processes or resources, or raise cluster.wait_s"
            )
    ray.get(started)


def _copy_to(actor: Any, near: socket.socket) -> None:
    with suppress(RayError, OSError):  # `_copy_from` meets the same fault
        while data := near.recv(MESSAGE_BYTES):
            ray.get(actor.write.remote(data))  # one at a time, since the actor's threads keep no order


def _copy_from(actor: Any, near: socket.socket) -> None:
    while (part := ray.get(actor.read.remote()))[1]:
        is_output, data = part
        with suppress(OSError):  # the controller is ending the process
            os.write(1, data) if is_output else near.sendall(data)


def _in_thread(work: Callable[..., object], *arguments: Any) -> None:
    threading.Thread(target=work, args=arguments, daemon=True).start()
