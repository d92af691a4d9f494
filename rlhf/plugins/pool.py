"""Processes that run plugins while the controller does other work. One that hangs or dies is replaced."""

import math
import os
import pickle
import socket
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import count
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

from models.errors import UserError
from rlhf.plugins.process import PluginProcess, start_log
from rlhf.plugins.runner import Call, Failure, Question, Reply, Source

IMPORT_LIMIT_S = 600
GIVE_UP_AFTER = 32  # timeouts of a plugin that has not answered once in this step, or outages in a row
_GRACE_S = 1.0  # for an async function's own timeout to come first
_MAX_CHUNK = 64  # calls of a plain function that are sent at once


@dataclass(frozen=True)
class Request:
    """A question that a plugin has put to the controller with `controller.ask`."""

    question: Any
    _number: int
    _process: PluginProcess

    def reply(self, answer: Any) -> None:
        """Answer it, once and from any thread. That never waits, and does nothing if the process is gone."""
        self._process.send(Reply(self._number, answer))


@dataclass
class _Job:
    call: Call
    future: Future = field(default_factory=Future)
    alone: bool = False  # it was running when a process was lost, and may be to blame


@dataclass(eq=False)
class _Slot:
    process: PluginProcess
    deadline: float  # for its next message, while it has jobs
    ready: bool = False  # it has imported the plugins
    retired: bool = False  # it gets no more calls, and is ended after its last
    jobs: dict[int, _Job] = field(default_factory=dict)  # unanswered, in order, and all of one plugin

    @property
    def first(self) -> _Job:
        return next(iter(self.jobs.values()))


class Pool:
    """A thread of its own hands calls out and collects their outcomes."""

    def __init__(
        self,
        sources: Sequence[Source],
        size: int,
        concurrency: int,
        log: Path | None,
        on_request: Callable[[Request], object] | None = None,
        debug: bool = False,
    ) -> None:
        """At most `concurrency` calls of one plugin are under way at once.

        `on_request` is called in the pool's thread, so it must not wait: a queue's `put` will do.
        With `debug` the processes share the controller's terminal.
        """
        self._on_request, self._debug = on_request, debug
        self._sources, self._size, self._concurrency = sources, size, concurrency
        self._slots: list[_Slot] = []
        self._queues: list[deque[_Job]] = [deque() for _ in sources]
        self._numbers, self._lock, self._closed = count(), threading.Lock(), False
        self._bell, self._ringer = socket.socketpair()  # wakes the thread
        self._ringer.setblocking(False)
        self._thread = threading.Thread(target=self._dispatch, daemon=True)
        self._copier: threading.Thread | None
        self._output, self._copier = start_log(log) if log else (os.dup(2), None)
        self.begin_step()
        try:
            for slot in [self._new_slot() for _ in range(size)]:
                answered = slot.process.connection.poll(IMPORT_LIMIT_S)
                message: Any = slot.process.receive() if answered else _slow_import()
                if isinstance(message, Failure):
                    raise UserError(message.text)
                slot.ready = True
        except BaseException:
            self.close()
            raise
        self._is_async = [is_async for is_async, _ in message]
        self.descriptions = [description for _, description in message]
        self._thread.start()

    def begin_step(self) -> None:
        """Give every plugin a new chance, if it was given up."""
        with self._lock:
            self._timeouts: Counter[int] = Counter()
            self._outages: Counter[int] = Counter()  # since each plugin's last answer
            self._answered: set[int] = set()

    def submit(self, calls: Sequence[tuple[int, Any]]) -> list[Future]:
        """For each plugin and argument, the future of its outcome: the plugin's result, or a `Failure`."""
        jobs = [_Job(Call(next(self._numbers), plugin, pickle.dumps(argument))) for plugin, argument in calls]
        with self._lock:
            if self._closed:
                raise RuntimeError("the plugins' processes have ended")
            for job in jobs:
                self._queues[job.call.plugin].append(job)
        self._ring()
        return [job.future for job in jobs]

    @property
    def is_replaying(self) -> bool:
        """Whether calls that were lost with their process are still to be made again, each alone."""
        with self._lock:
            queued = (job for queue in self._queues for job in queue)
            return any(job.alone for job in (*queued, *(slot.first for slot in self._slots if slot.jobs)))

    def cancel_waiting(self) -> None:
        """Forget the calls that have not begun."""
        with self._lock:
            for queue in self._queues:
                queue.clear()

    def close(self) -> None:
        self._closed = True
        if self._thread.is_alive():
            self._ring()
            self._thread.join()
        while self._slots:
            self._slots.pop().process.kill()
        self._bell.close()
        self._ringer.close()
        os.close(self._output)
        if self._copier:
            self._copier.join(_GRACE_S)

    def _ring(self) -> None:
        with suppress(BlockingIOError):  # it is ringing already
            self._ringer.send(b"!")

    def _dispatch(self) -> None:
        try:
            while not self._closed:
                deadlines = [slot.deadline - time.monotonic() for slot in self._slots if slot.jobs]
                connections = [slot.process.connection for slot in self._slots]
                speaking = wait([self._bell, *connections], max(0, min(deadlines)) if deadlines else None)
                if self._bell in speaking:
                    self._bell.recv(1 << 16)
                with self._lock:
                    for slot in list(self._slots):
                        self._listen(slot, slot.process.connection in speaking)
                    self._give_up_on_the_silent()
                    self._hand_out()
        except BaseException as error:  # such as no memory for a new process; nobody may wait for ever
            with self._lock:
                self._closed = True
                for jobs in (*self._queues, *(slot.jobs.values() for slot in self._slots)):
                    for job in jobs:
                        job.future.set_exception(error)

    def _listen(self, slot: _Slot, speaking: bool) -> None:
        if speaking:
            message = slot.process.receive()
        elif slot.jobs and time.monotonic() > slot.deadline and not slot.process.connection.poll():
            message = self._sources[slot.first.call.plugin].timeout() if slot.ready else _slow_import()
        else:
            return
        if isinstance(message, Failure):
            self._lose(slot, message)
            return
        if isinstance(message, Question):
            assert self._on_request
            self._on_request(Request(message.content, message.number, slot.process))
            return
        if slot.ready:
            self._finish(slot.jobs.pop(message.number), message.outcome)
            slot.retired = message.retired
        slot.ready = True
        self._restart_clock(slot)
        if slot.retired and not slot.jobs:
            self._remove(slot)

    def _restart_clock(self, slot: _Slot) -> None:
        if slot.ready and slot.jobs:
            plugin = slot.first.call.plugin
            limit_s = self._sources[plugin].limit_s + _GRACE_S * self._is_async[plugin]
            slot.deadline = time.monotonic() + limit_s

    def _hand_out(self) -> None:
        # Async plugins come first, so that their waiting overlaps the others' work.
        for plugin in sorted(range(len(self._queues)), key=lambda plugin: not self._is_async[plugin]):
            while self._queues[plugin] and self._send_some(plugin):
                pass

    def _send_some(self, plugin: int) -> bool:
        """Send calls from the front of the plugin's queue to one process. Returns whether there was room."""
        queue, is_async = self._queues[plugin], self._is_async[plugin]
        working = [slot for slot in self._slots if slot.jobs and slot.first.call.plugin == plugin]
        room = self._concurrency - sum(len(slot.jobs) if is_async else 1 for slot in working)
        # An async plugin's calls share one event loop.
        joinable = [
            slot for slot in working if is_async and not (slot.retired or slot.first.alone or queue[0].alone)
        ]
        share = math.ceil(min(self._concurrency, len(queue) + self._concurrency - room) / self._size)
        if self._sources[plugin].spread:
            joinable = [slot for slot in joinable if len(slot.jobs) < share]
        if room <= 0 or not (slot := joinable[0] if joinable else self._idle_slot()):
            return False
        most = room if is_async else min(_MAX_CHUNK, math.ceil(len(queue) / self._size / 8))
        if self._sources[plugin].spread:
            most = min(most, share - len(slot.jobs))
        jobs = [queue.popleft()]
        while queue and len(jobs) < most and not (jobs[0].alone or queue[0].alone):
            jobs.append(queue.popleft())
        slot.jobs |= {job.call.number: job for job in jobs}
        slot.process.send([job.call for job in jobs])
        if not joinable:
            self._restart_clock(slot)
        return True

    def _idle_slot(self) -> _Slot | None:
        idle = [slot for slot in self._slots if not slot.jobs]
        has_room = sum(not slot.retired for slot in self._slots) < self._size
        return idle[0] if idle else self._new_slot() if has_room else None

    def _new_slot(self) -> _Slot:
        process = PluginProcess(self._sources, None if self._debug else self._output)
        self._slots.append(_Slot(process, deadline=time.monotonic() + IMPORT_LIMIT_S))
        return self._slots[-1]

    def _lose(self, slot: _Slot, failure: Failure) -> None:
        """The call that is to blame fails, and the process's other calls are queued again."""
        jobs = self._remove(slot)
        if not jobs:
            return
        plugin = jobs[0].call.plugin
        if not slot.ready:  # a process that no longer imports the plugins would fare no better with the rest
            blamed, failure = len(jobs), replace(failure, outage=True)  # it has seen none of their inputs
        elif self._is_async[plugin] and len(jobs) > 1:  # it may be any of them
            blamed = 0
            for job in jobs:
                job.alone = True
        else:
            blamed = 1
        for job in jobs[:blamed]:
            self._finish(job, failure)
        self._queues[plugin].extend(jobs[blamed:])

    def _remove(self, slot: _Slot) -> list[_Job]:
        self._slots.remove(slot)
        slot.process.kill()
        return list(slot.jobs.values())

    def _finish(self, job: _Job, outcome: Any) -> None:
        job.future.set_result(outcome)
        plugin = job.call.plugin
        if isinstance(outcome, Failure) and outcome.timed_out:
            (self._outages if outcome.outage else self._timeouts)[plugin] += 1
        else:
            self._answered.add(plugin)
            self._outages[plugin] = 0

    def _give_up_on_the_silent(self) -> None:
        """Thousands of calls that each run out of time would take hours to stop the run."""
        for plugin in range(len(self._sources)):
            hangs = self._timeouts[plugin] >= GIVE_UP_AFTER and plugin not in self._answered
            if not hangs and self._outages[plugin] < GIVE_UP_AFTER:
                continue
            jobs = self._queues[plugin]
            for slot in [slot for slot in self._slots if slot.jobs and slot.first.call.plugin == plugin]:
                jobs += self._remove(slot)
            # These calls have not had their turn, so their inputs are not to blame.
            text = f"given up after {GIVE_UP_AFTER} calls without a result"
            failure = Failure(text, timed_out=True, outage=True)
            while jobs:
                jobs.pop().future.set_result(failure)


def _slow_import() -> Failure:
    return Failure(f"importing it took more than {IMPORT_LIMIT_S} s")
