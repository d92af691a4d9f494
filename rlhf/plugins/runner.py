"""Calls plugins on the main thread: in a process of the pool, or in the caller's for debugging."""

import asyncio
import inspect
import os
import pickle
import signal
import sys
import threading
import traceback
from bdb import BdbQuit
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cache, partial
from itertools import count
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

from models.errors import UserError
from rlhf import packages
from rlhf.plugins.loading import Folder, file_of, users_traceback
from rlhf.plugins.outages import Unavailable, outage_in
from rlhf.plugins.reaper import fork_under_reaper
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

    place: str  # its file or module
    load: Callable[[Folder], Plugin]
    limit_s: float  # for one call
    limit_name: str  # the setting behind that limit, with its value
    spread: bool = False  # async calls go to all processes, and do not share one

    def timeout(self) -> Failure:
        return Failure(f"no result within {self.limit_name}", timed_out=True)


class Call(NamedTuple):
    number: int  # comes back with the outcome
    plugin: int
    argument: bytes  # pickled for each call, so that one which changes its argument affects no other


class Answer(NamedTuple):
    number: int  # the call's
    outcome: Any
    retired: bool  # the process wants no more calls


class Question(NamedTuple):
    """What a plugin asks the controller in the middle of a call."""

    number: int
    content: Any


class Reply(NamedTuple):
    number: int  # the question's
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

    def listen(self, on_calls: Callable[[list[Call]], object]) -> None:
        """Receive calls and replies. The process ends when it can no longer do so."""
        try:
            while True:
                if isinstance(message := self.connection.recv(), Reply):
                    self._replies.pop(message.number).set_result(message.content)
                else:
                    on_calls(message)
        except EOFError:
            os._exit(0)
        except BaseException:
            traceback.print_exc()
            os._exit(1)


controller = Controller()


class Runner:
    def __init__(self, sources: Sequence[Source], timed: bool) -> None:
        self._sources, self._timed = sources, timed
        # One loop for good: plugins keep clients and semaphores, which belong to the loop of their first use.
        self.loop = asyncio.new_event_loop()
        asyncio.set_event_loop(self.loop)
        working_directory = Path.cwd()
        folder_at = cache(lambda home: Folder(home, working_directory))
        files = [file_of(source.place) for source in sources]
        self._folders = [folder_at(file.parent if file else working_directory) for file in files]
        self._active: Folder | None = None
        self._activation = ExitStack()
        self.plugins = []
        for source, folder in zip(sources, self._folders, strict=True):
            self.activate(folder)
            with _ending_forks():
                self.plugins.append(source.load(folder))

    def activate(self, folder: Folder | None) -> None:
        """Make this folder's modules importable, in place of any other's."""
        if folder is not self._active:
            self._activation.close()
            self._active = folder
            if folder:
                self._activation.enter_context(folder.importable())

    def call(self, call: Call) -> Any:
        """The outcome. A plain function runs outside the event loop, since it may start one of its own."""
        self.activate(self._folders[call.plugin])
        try:
            with _ending_forks():
                outcome = self.plugins[call.plugin].call(pickle.loads(call.argument))
                return self.loop.run_until_complete(outcome) if inspect.isawaitable(outcome) else outcome
        except BaseException as error:
            return self._failure(error)

    async def call_async(self, call: Call) -> Any:
        self.activate(self._folders[call.plugin])
        source = self._sources[call.plugin]
        limit = asyncio.timeout(source.limit_s)
        try:
            async with limit:
                with _ending_forks():
                    return await self.plugins[call.plugin].call(pickle.loads(call.argument))
        except BaseException as error:
            if not limit.expired():
                return self._failure(error)
            retire()  # what it was waiting for may be a thread, which cannot be cancelled
            return source.timeout()

    def _failure(self, error: BaseException) -> Failure:
        if isinstance(error, KeyboardInterrupt | BdbQuit) and not self._timed:
            raise error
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
    """The life of a process of the pool. It sends an `Answer` for each call."""
    # Schedulers signal every process of a job, and the controller wants to finish its step. A handler and not
    # SIG_IGN, which a plugin's own children would inherit: it must be able to terminate them.
    for number in POLITE:
        signal.signal(number, lambda *_: None)
    fork_under_reaper(descriptor)
    os.register_at_fork(after_in_child=lambda: signal.signal(signal.SIGTERM, signal.SIG_DFL))
    os.set_inheritable(descriptor, False)
    controller.connection = Connection(descriptor)
    sources, sys.path[:] = controller.connection.recv()
    del sys.argv[1:]  # a plugin may parse it
    packages.prefer_users()
    try:
        runner = Runner(sources, timed=True)
    except UserError as error:
        controller.send(Failure(str(error)))
        return
    controller.send([(plugin.is_async, plugin.description) for plugin in runner.plugins])
    plain: list[Call] = []
    running: set[asyncio.Task] = set()

    async def answer(call: Call) -> None:
        _send(call, await runner.call_async(call))

    def start(calls: list[Call]) -> None:
        if not runner.plugins[calls[0].plugin].is_async:
            plain.extend(calls)
            runner.loop.stop()
            return
        for call in calls:
            running.add(task := runner.loop.create_task(answer(call)))
            task.add_done_callback(running.discard)

    on_calls = partial(runner.loop.call_soon_threadsafe, start)
    threading.Thread(target=controller.listen, args=[on_calls], daemon=True).start()
    while True:
        runner.loop.run_forever()
        while plain:
            outcome = runner.call(call := plain.pop(0))
            signal.alarm(0)  # one that a call left behind would ring in the next
            _send(call, outcome)


def _send(call: Call, outcome: Any) -> None:
    try:
        controller.send(Answer(call.number, outcome, _retired.is_set()))
    except Exception as error:  # it holds an object of the user's, such as a generator
        failure = Failure(f"its result cannot be sent to the controller: {error!r}")
        controller.send(Answer(call.number, failure, _retired.is_set()))


class InProcess:
    """Stands in for the pool, without time limits, so that `breakpoint()` works in a function."""

    def __init__(self, sources: Sequence[Source]) -> None:
        self._path = list(sys.path)
        self._users_modules: dict[str, Any] = {}
        with self._as_user():
            self._runner = Runner(sources, timed=False)
            self._runner.activate(None)
        self.descriptions = [plugin.description for plugin in self._runner.plugins]

    def begin_step(self) -> None:
        """Only the pool counts timeouts."""

    def submit(self, calls: Sequence[tuple[int, Any]]) -> list[Future]:
        futures: list[Future] = [Future() for _ in calls]
        with self._as_user():
            try:
                for future, (plugin, argument) in zip(futures, calls, strict=True):
                    future.set_result(self._runner.call(Call(0, plugin, pickle.dumps(argument))))
            finally:
                self._runner.activate(None)
        return futures

    def close(self) -> None:
        asyncio.set_event_loop(None)
        self._runner.loop.close()

    @contextmanager
    def _as_user(self) -> Iterator[None]:
        """Within this block `models` and `workers` are the user's packages, and not ours."""

        # Modules are put back and not imported anew, or there would be two classes called UserError.
        def contested() -> dict[str, Any]:
            names = [name for name in sys.modules if name.partition(".")[0] in ("models", "workers")]
            return {name: sys.modules.pop(name) for name in names}

        our_modules, our_path = contested(), sys.path
        packages.prefer_users()
        sys.modules.update(self._users_modules)
        sys.path = self._path
        try:
            yield
        finally:
            self._users_modules, sys.path = contested(), our_path
            packages.prefer_ours()
            sys.modules.update(our_modules)
