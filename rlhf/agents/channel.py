"""Model calls on their way from the agents' processes to the controller, and the replies back."""

import queue
import socket
import tempfile
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import fields
from itertools import count
from multiprocessing.connection import Client, Connection
from typing import NamedTuple

import numpy as np

from workers.rollout.response import Response


class Ask(NamedTuple):
    episode: int
    context: np.ndarray
    seed: int
    max_tokens: int
    stop: tuple[str, ...]
    spent: int  # of `rollout.max_response_tokens`, before this call samples
    is_first: bool  # of an attempt at the episode
    known_routes: int = 0  # as in a `Request`


class Caller(NamedTuple):
    """Whom an `Ask` came from."""

    connection: Connection
    number: int

    def answer(self, answer: Response | None) -> None:
        """None says that the episode has been given up."""
        # Not as a `Response`: over there, `workers` may be a package of the user's.
        members = answer and [getattr(answer, each.name) for each in fields(Response)]
        with suppress(OSError):  # its process has died, which the pool reports
            self.connection.send((self.number, members))


class Switchboard:
    """The controller's end: a Unix socket in a folder that only this user can enter."""

    def __init__(self) -> None:
        # Model calls, and the numbers of episodes that have ended.
        self.inbox: queue.SimpleQueue[tuple[Caller, Ask] | int] = queue.SimpleQueue()
        self._folder = tempfile.TemporaryDirectory(prefix="rlhf", dir="/tmp")  # a socket's path is short
        self.address = f"{self._folder.name}/agents"
        self._listener = socket.create_server(self.address, family=socket.AF_UNIX)
        threading.Thread(target=self._accept, daemon=True).start()

    def close(self) -> None:
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()
        self._folder.cleanup()

    def _accept(self) -> None:
        with suppress(OSError):
            while True:
                connection = Connection(self._listener.accept()[0].detach())
                threading.Thread(target=self._listen, args=[connection], daemon=True).start()

    def _listen(self, connection: Connection) -> None:
        with suppress(EOFError, OSError):
            while True:
                number, ask = connection.recv()
                self.inbox.put((Caller(connection, number), ask))


class Line:
    """A process's end. With its own threads, it also answers an agent that blocks the event loop."""

    def __init__(self, address: str) -> None:
        self._connection = Client(address, "AF_UNIX")
        self._numbers, self._sender = count(), ThreadPoolExecutor(1)
        self._waiting: dict[int, Future[Response | None]] = {}
        threading.Thread(target=self._listen, daemon=True).start()

    def ask(self, ask: Ask) -> Future[Response | None]:
        number = next(self._numbers)
        future = self._waiting[number] = Future()
        future.set_running_or_notify_cancel()  # the engine goes on whether or not the caller still waits
        self._sender.submit(self._connection.send, (number, ask))
        return future

    def _listen(self) -> None:
        with suppress(EOFError, OSError):
            while True:
                number, members = self._connection.recv()
                self._waiting.pop(number).set_result(members and Response(*members))
