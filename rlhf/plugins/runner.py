"""A process of the pool from the inside: it loads the plugins, and calls them on its main thread.

It may run under another interpreter. So this file and all that it imports need only the standard library of
Python 3.10; `pyproject.toml` lists those files.
"""

import asyncio
import hashlib
import inspect
import os
import pickle
import signal
import socket
import sys
import threading
import traceback
from bdb import BdbQuit
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass
from importlib import import_module
from itertools import count
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from models.errors import UserError
from rlhf import packages
from rlhf.plugins.loading import users_traceback
from rlhf.plugins.outages import Unavailable, outage_in
from rlhf.signals import POLITE

_retired = threading.Event()


def retire() -> None:
    """Have this process of the pool replaced once its calls have ended, as when a thread of it hangs."""
    _retired.set()


@dataclass(frozen=True)
class Failure:
    """The outcome of a call that gave no result."""

    text: str
    timed_out: bool = False
    outage: bool = False  # something outside has failed, and not the user's code on this input
    is_second_loss: bool = False  # the call has lost a process that it shared, and then one of its own

    @staticmethod
    def of(error: BaseException) -> "Failure":
        if outage := outage_in(error):
            return Failure(str(outage), timed_out=isinstance(outage, Unavailable), outage=True)
        return Failure(users_traceback(error))


@dataclass(frozen=True)
class Plugin:
    call: Callable[[Any], Any]  # from a call's argument to its outcome, or to an awaitable of that
    is_async: bool
    description: Any  # what the controller, which never imports the plugin, is told of it


@dataclass(frozen=True)
class Source:
    """How to get a plugin. It is pickled, and sent to each process."""

    load: Callable[[], Plugin]
    limit_s: float  # for one call
    limit_name: str  # the setting behind that limit, with its value
    spread: bool = False  # async calls go to all processes, and do not share one
    imports: Sequence[str] = ()  # our modules that `load` needs, for which `models` must still be ours

    def timeout(self) -> Failure:
        return Failure(f"no result within {self.limit_name}", timed_out=True)


class Start(NamedTuple):
    """The first message to a process."""

    sources: Sequence[Source]
    path: list[str]  # for imports, after the working directory and before the interpreter's own
    digests: dict[str, str]  # of the files that must be as the controller has them
    is_remote: bool
    debugged_by: int | None  # the id of a controller that shares its terminal


class Call(NamedTuple):
    number: int  # comes back with the outcome
    plugin: int
    argument: bytes  # pickled for each call, so that one which changes its argument affects no other


class Answer(NamedTuple):
    number: int  # the call's
    outcome: Any
    retired: bool  # the process wants no more calls


class Question(NamedTuple):
    """What a plugin asks in the middle of a call. It comes back with the reply as its content."""

    number: int
    content: Any


class Controller:
    """A process's end of its connection. Any thread may use it, also while the event loop is blocked."""

    connection: Connection

    def __init__(self) -> None:
        self._numbers, self._sending = count(), threading.Lock()
        self._replies: dict[int, Future] = {}

    def ask(self, question: Any) -> Future:
        """The future of the reply. In the controller, the pool's `on_request` gets the question."""
        number = next(self._numbers)
        future = self._replies[number] = Future()
        future.set_running_or_notify_cancel()  # the controller goes on whether or not the caller still waits
        self.send(Question(number, question))
        return future

    def send(self, message: Any) -> None:
        with self._sending:
            self.connection.send(message)

    def listen(self, loop: asyncio.AbstractEventLoop, on_calls: Callable[[list[Call]], object]) -> None:
        """Receive calls and replies. The process ends when it can no longer do so."""
        try:
            while True:
                if isinstance(message := self.connection.recv(), Question):
                    self._replies.pop(message.number).set_result(message.content)
                else:
                    loop.call_soon_threadsafe(on_calls, message)
        except EOFError:
            os._exit(0)
        except BaseException:
            traceback.print_exc()
            os._exit(1)


controller = Controller()


class Runner:
    """Async calls share one event loop for good, since a plugin's clients belong to the loop of their first
    use. A plain function runs outside it, since it may start one of its own."""

    def __init__(self, start: Start) -> None:
        self._start, self._loop = start, asyncio.new_event_loop()
        asyncio.set_event_loop(self._loop)
        self._plain_calls: list[Call] = []
        with _ending_forks():
            self.plugins = [source.load() for source in start.sources]

    def run(self) -> NoReturn:
        """Send an `Answer` for each call that comes."""
        threading.Thread(target=controller.listen, args=[self._loop, self._take], daemon=True).start()
        while True:
            self._loop.run_forever()
            while self._plain_calls:
                self._answer_plainly(self._plain_calls.pop(0))

    def _take(self, calls: list[Call]) -> None:
        if not self.plugins[calls[0].plugin].is_async:
            self._plain_calls += calls
            self._loop.stop()
            return
        for call in calls:
            self._loop.create_task(self._answer(call))  # the timer of its limit keeps it from being collected

    def _answer_plainly(self, call: Call) -> None:
        try:
            with _ending_forks():
                outcome = self.plugins[call.plugin].call(pickle.loads(call.argument))
                outcome = self._loop.run_until_complete(outcome) if inspect.isawaitable(outcome) else outcome
        except BaseException as error:
            outcome = self._failure(error)
        signal.alarm(0)  # one that a call left behind would ring in the next
        _send(call, outcome)

    async def _answer(self, call: Call) -> None:
        source, task = self._start.sources[call.plugin], asyncio.current_task()
        assert task
        limit = self._loop.call_later(source.limit_s, task.cancel)
        try:
            with _ending_forks():
                outcome = await self.plugins[call.plugin].call(pickle.loads(call.argument))
        except BaseException as error:
            outcome = self._failure(error)
            if self._loop.time() >= limit.when():
                retire()  # what it was waiting for may be a thread, which cannot be cancelled
                outcome = source.timeout()
        limit.cancel()
        _send(call, outcome)

    def _failure(self, error: BaseException) -> Failure:
        if isinstance(error, BdbQuit) and self._start.debugged_by:  # the debugger's `quit` ends the command
            os.kill(self._start.debugged_by, signal.SIGINT)
        return Failure.of(error)


@contextmanager
def _ending_forks() -> Iterator[None]:
    """A child that a plugin forks in this block ends on leaving it, with Python's usual exit status."""
    own_id, status = os.getpid(), 0
    try:
        yield
    except BaseException as error:
        code = error.code if isinstance(error, SystemExit) else 1
        status = code if isinstance(code, int) else int(code is not None)
        raise
    finally:
        if os.getpid() != own_id:
            os._exit(status)


def serve(descriptor: int) -> None:
    """The life of a process of the pool, whose connection has this `descriptor`."""
    # Schedulers signal every process of a job, and the controller wants to finish its step. A handler and not
    # SIG_IGN, which a plugin's own children would inherit: it must be able to terminate them.
    for number in POLITE:
        signal.signal(number, lambda *_: None)
    os.register_at_fork(after_in_child=lambda: signal.signal(signal.SIGTERM, signal.SIG_DFL))
    os.set_inheritable(descriptor, False)
    controller.connection = Connection(descriptor)
    start: Start = controller.connection.recv()
    sys.path[:] = dict.fromkeys([str(Path.cwd()), *start.path, *sys.path[1:]])  # the first is our own folder
    del sys.argv[1:]  # a plugin may parse it
    for source in start.sources:
        for module in source.imports:
            import_module(module)
    packages.prefer(ours=False)
    try:
        for name, digest in start.digests.items():
            _require_file(Path(name).expanduser(), digest)
        runner = Runner(start)
    except Exception as error:
        text = str(error) if isinstance(error, UserError) else users_traceback(error)
        controller.send(Failure(f"on the node {socket.gethostname()}: {text}" if start.is_remote else text))
        return
    controller.send([(plugin.is_async, plugin.description) for plugin in runner.plugins])
    runner.run()


def _require_file(file: Path, digest: str) -> None:
    if not file.is_file() or hashlib.sha256(file.read_bytes()).hexdigest() != digest:
        raise UserError(
            f"{file.absolute()} is missing, or differs from the controller's. Keep it on storage that every "
            "node has under the same path, or in the working directory of a Ray job"
        )


def _send(call: Call, outcome: Any) -> None:
    try:
        controller.send(Answer(call.number, outcome, _retired.is_set()))
    except Exception as error:  # it holds an object of the user's, such as a generator
        failure = Failure(f"its result cannot be sent to the controller: {error!r}")
        controller.send(Answer(call.number, failure, _retired.is_set()))
