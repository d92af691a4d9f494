"""Calls reward functions on the main thread: in a process of the pool, or in the caller's for debugging."""

import asyncio
import inspect
import os
import pickle
import signal
import sys
from bdb import BdbQuit
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from models.errors import UserError
from rlhf import packages
from rlhf.rewards.contracts import CONTRACTS, BadReturn, Grade, Signature, call, recognise
from rlhf.rewards.loading import load, users_traceback
from rlhf.rewards.remote import Server, is_url


@dataclass(frozen=True)
class Setup:
    entries: Sequence[str]
    timeout_s: float
    concurrency: int


@dataclass(frozen=True)
class Call:
    function: int  # its place in Setup.entries
    samples: tuple[int, ...]
    arguments: bytes  # pickled for each call, so that one which changes its arguments affects no other


@dataclass(frozen=True)
class Failure:
    text: str
    divisible: bool = True  # one sample may be to blame, and the others succeed without it
    timed_out: bool = False

    @staticmethod
    def timeout(seconds: float) -> "Failure":
        return Failure(f"no result within reward.timeout_s={seconds:g}", timed_out=True)


type Outcome = list[Grade] | Failure


class Runner:
    def __init__(self, setup: Setup, timed: bool) -> None:
        sys.path.insert(0, str(Path.cwd()))
        self._setup, self._timed = setup, timed
        # One loop for good: plugins keep clients and semaphores, which belong to the loop of their first use.
        self.loop = asyncio.new_event_loop()
        asyncio.set_event_loop(self.loop)
        loaded = [self._load(entry) for entry in setup.entries]
        self._functions = [function for function, _ in loaded]
        self.signatures = [signature for _, signature in loaded]

    def _load(self, entry: str) -> tuple[Any, Signature]:
        if not is_url(entry):
            return load(entry)
        server = Server(entry, self._setup.timeout_s, self._setup.concurrency)
        return server, recognise(server, "url")

    def run(self, calls: Sequence[Call], report: Callable[[int, Outcome], None]) -> None:
        """Calls of one function. Each outcome is reported as soon as it is known, with the call's index."""
        waiting = enumerate(calls)

        async def lane() -> None:
            for index, each in waiting:
                report(index, await self._call_async(each))

        async def lanes() -> None:
            await asyncio.gather(*(lane() for _ in range(min(self._setup.concurrency, len(calls)))))

        if self.signatures[calls[0].function].is_async:
            self.loop.run_until_complete(lanes())
        else:  # outside the loop, since a function may start one of its own
            for index, each in waiting:
                report(index, self._call(each))

    def _call(self, each: Call) -> Outcome:
        signature = self.signatures[each.function]
        logs: dict[str, Any] = {}
        try:
            value = call(self._functions[each.function], signature, pickle.loads(each.arguments), logs)
            if inspect.isawaitable(value):  # an async function under a plain decorator
                value = self.loop.run_until_complete(value)
            return CONTRACTS[signature.contract].grades(value, len(each.samples), logs)
        except BaseException as error:
            return self._failure(error)

    async def _call_async(self, each: Call) -> Outcome:
        function, signature = self._functions[each.function], self.signatures[each.function]
        remote = isinstance(function, Server)  # which times each of its attempts
        limit = asyncio.timeout(self._setup.timeout_s if self._timed and not remote else None)
        logs: dict[str, Any] = {}
        try:
            async with limit:
                value = await call(function, signature, pickle.loads(each.arguments), logs)
            return CONTRACTS[signature.contract].grades(value, len(each.samples), logs)
        except BaseException as error:
            if remote and isinstance(error, Exception):
                return Failure(str(error), divisible=False, timed_out=isinstance(error, ConnectionError))
            return Failure.timeout(self._setup.timeout_s) if limit.expired() else self._failure(error)

    def _failure(self, error: BaseException) -> Failure:
        if isinstance(error, KeyboardInterrupt | BdbQuit) and not self._timed:
            raise error
        if isinstance(error, BadReturn):
            return Failure(str(error), divisible=False)
        return Failure(users_traceback(error))


def serve(descriptor: int) -> None:
    """The life of a process of the pool."""
    # Schedulers signal every process of a job, and the controller wants to finish its step. A handler and not
    # SIG_IGN, which a plugin's own children would inherit: it must be able to terminate them.
    for number in signal.SIGINT, signal.SIGTERM:
        signal.signal(number, lambda *_: None)
    os.register_at_fork(after_in_child=lambda: signal.signal(signal.SIGTERM, signal.SIG_DFL))
    os.set_inheritable(descriptor, False)
    controller = Connection(descriptor)
    setup, sys.path[:] = controller.recv()
    del sys.argv[1:]  # a plugin may parse it
    packages.prefer_users()
    try:
        runner = Runner(setup, timed=True)
    except UserError as error:
        controller.send(Failure(str(error)))
        return

    def report(index: int, outcome: Outcome) -> None:
        if not runner.signatures[calls[index].function].is_async:
            signal.alarm(0)  # one that a call left behind would ring in the next
        controller.send((index, outcome))

    controller.send(runner.signatures)
    while True:
        calls = controller.recv()
        runner.run(calls, report)


class InProcess:
    """Stands in for the pool, without time limits, so that `breakpoint()` works in a function."""

    def __init__(self, setup: Setup) -> None:
        self._path = list(sys.path)
        self._users_modules: dict[str, Any] = {}
        with self._as_user():
            self._runner = Runner(setup, timed=False)
        self.signatures = self._runner.signatures

    def run(self, calls: Sequence[Call]) -> list[Outcome]:
        outcomes: list[Outcome] = []
        with self._as_user():
            for each in calls:
                self._runner.run([each], lambda _, outcome: outcomes.append(outcome))
        return outcomes

    def close(self) -> None:
        asyncio.set_event_loop(None)
        self._runner.loop.close()

    @contextmanager
    def _as_user(self) -> Iterator[None]:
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
