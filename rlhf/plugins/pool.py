"""Processes that run plugins while the controller does other work. One that hangs or dies is replaced."""

import math
import os
import pickle
import select
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

from models.errors import UserError
from rlhf.plugins.placement import Placement
from rlhf.plugins.process import PluginProcess, output_to
from rlhf.plugins.runner import Call, Failure, Question, Source
from workers.cluster.nodes import Nodes

IMPORT_LIMIT_S = 600
GIVE_UP_AFTER = 32  # timeouts of a plugin that has not answered once in this step, or outages in a row
_GRACE_S = 1.0  # for an async function's own timeout to come first
_LONGEST_WAIT_S = 3600  # of one poll, whose milliseconds must fit 32 bits
_MAX_CHUNK = 64  # calls of a plain function that are sent at once
_MAX_LOST_NODES = 3  # for one call, which may be what brings them down
_ONE_LOSS_S = 30  # a node's processes are not all found lost at once, and a call may meet several


class Request(NamedTuple):
    """A question that a plugin has put to the controller with `controller.ask`."""

    question: Any
    reply: Callable[[Any], None]  # once, from any thread. It never waits, even if the process is gone


@dataclass
class _Job:
    call: Call
    future: Future = field(default_factory=Future)
    alone: bool = False  # it was running when a process was lost, and may be to blame
    nodes_lost_at: list[float] = field(default_factory=list)


@dataclass(eq=False)
class _Lane:
    """The calls of one plugin."""

    source: Source
    is_async: bool
    queue: deque[_Job] = field(default_factory=deque)
    has_answered: bool = False  # in this step
    strikes: int = 0  # towards `GIVE_UP_AFTER`

    def finish(self, job: _Job, outcome: Any) -> None:
        job.future.set_result(outcome)
        if isinstance(outcome, Failure) and outcome.timed_out:
            self.strikes += outcome.outage or not self.has_answered
        else:
            self.has_answered, self.strikes = True, 0


@dataclass(eq=False)
class _Slot:
    process: PluginProcess
    deadline: float  # for its next message, while it has jobs
    ready: bool = False  # it has imported the plugins
    retired: bool = False  # it gets no more calls, and is ended after its last
    jobs: dict[int, _Job] = field(default_factory=dict)  # unanswered, in order
    lane: _Lane = field(init=False)  # of all those jobs


class Pool:
    """A thread of its own hands calls out and collects their outcomes."""

    def __init__(
        self,
        sources: Sequence[Source],
        size: int,
        concurrency: int,
        log: Path | None,
        on_request: Callable[[Request], object] = lambda request: None,
        placement: Placement = Placement(),  # noqa: B008 (it is frozen)
    ) -> None:
        """At most `concurrency` calls of one plugin are under way at once.

        `on_request` is called in the pool's thread, so it must not wait: a queue's `put` will do.
        """
        self._size, self._concurrency, self._on_request = size, concurrency, on_request
        self._slots: list[_Slot] = []
        self._numbers, self._lock, self._closed = count(), threading.Lock(), False
        self._bell = os.eventfd(0)  # wakes the thread
        with ExitStack() as stack:
            stack.callback(os.close, self._bell)
            output, nodes = stack.enter_context(output_to(log)), None
            if placement.resources:
                nodes = stack.enter_context(closing(Nodes(placement.cluster, placement.resources, output)))
            self._start_process = partial(PluginProcess, sources, placement, output, nodes)
            stack.callback(lambda: list(map(self._remove, list(self._slots))))
            for slot in [self._new_slot() for _ in range(size)]:
                answered = slot.process.connection.poll(IMPORT_LIMIT_S)
                message: Any = slot.process.receive() if answered else _slow_import()
                if isinstance(message, Failure):
                    raise UserError(message.text)
                slot.ready = True
            self._resources = stack.pop_all()
        self._lanes = [
            _Lane(source, is_async) for source, (is_async, _) in zip(sources, message, strict=True)
        ]
        self.descriptions = [description for _, description in message]
        self._thread = threading.Thread(target=self._dispatch, daemon=True)
        self._thread.start()

    def begin_step(self) -> None:
        """Give every plugin a new chance, if it was given up."""
        with self._lock:
            for lane in self._lanes:
                lane.has_answered, lane.strikes = False, 0

    def submit(self, plugin: int, argument: Any) -> Future:
        """The future of a call's outcome: the plugin's result, or a `Failure`."""
        job = _Job(Call(next(self._numbers), plugin, pickle.dumps(argument)))
        with self._lock:
            if self._closed:
                raise RuntimeError("the plugins' processes have ended")
            queue = self._lanes[plugin].queue
            if not queue:  # or else the thread is woken already, or waits for room
                os.eventfd_write(self._bell, 1)
            queue.append(job)
        return job.future

    @property
    def is_replaying(self) -> bool:
        """Whether calls that were lost with their process are still to be made again, each alone."""
        with self._lock:
            return any(job.alone for job in self._unanswered())

    def cancel_waiting(self) -> None:
        """Forget the calls that have not begun."""
        with self._lock:
            for lane in self._lanes:
                lane.queue.clear()

    def close(self) -> None:
        self._closed = True
        os.eventfd_write(self._bell, 1)
        self._thread.join()
        self._resources.close()

    def _unanswered(self) -> list[_Job]:
        queued = (job for lane in self._lanes for job in lane.queue)
        return [*queued, *(job for slot in self._slots for job in slot.jobs.values())]

    def _dispatch(self) -> None:
        try:
            while not self._closed:
                deadlines = [slot.deadline - time.monotonic() for slot in self._slots if slot.jobs]
                poll = select.poll()  # `multiprocessing`'s own wait takes as long as a quick grader's call
                for each in self._bell, *(slot.process.connection.fileno() for slot in self._slots):
                    poll.register(each, select.POLLIN)
                speaking = dict(poll.poll(1000 * max(0, min([*deadlines, _LONGEST_WAIT_S]))))
                if self._bell in speaking:
                    os.eventfd_read(self._bell)
                with self._lock:
                    for slot in list(self._slots):
                        self._listen(slot, slot.process.connection.fileno() in speaking)
                    # Async plugins come first, so that their waiting overlaps the others' work.
                    for lane in sorted(self._lanes, key=lambda lane: not lane.is_async):
                        if lane.strikes >= GIVE_UP_AFTER:
                            self._give_up(lane)
                        while lane.queue and self._send_some(lane):
                            pass
        except BaseException as error:  # such as no memory for a new process; nobody may wait for ever
            with self._lock:
                self._closed = True
                for job in self._unanswered():
                    job.future.set_exception(error)

    def _listen(self, slot: _Slot, speaking: bool) -> None:
        if speaking:
            message = slot.process.receive()
        elif slot.jobs and time.monotonic() > slot.deadline and not slot.process.connection.poll():
            message = slot.lane.source.timeout() if slot.ready else _slow_import()
        else:
            return
        if isinstance(message, Failure):
            self._lose(slot, message)
        elif isinstance(message, Question):
            send = slot.process.send
            self._on_request(Request(message.content, lambda reply: send(message._replace(content=reply))))
        else:
            if slot.ready:
                slot.lane.finish(slot.jobs.pop(message.number), message.outcome)
                slot.retired = message.retired
            slot.ready = True
            self._restart_clock(slot)
            if slot.retired and not slot.jobs:
                self._remove(slot)

    def _restart_clock(self, slot: _Slot) -> None:
        if slot.ready and slot.jobs:
            slot.deadline = time.monotonic() + slot.lane.source.limit_s + _GRACE_S * slot.lane.is_async

    def _send_some(self, lane: _Lane) -> bool:
        """Send calls from the front of the lane's queue to one process. Returns whether there was room."""
        queue, working, usable = lane.queue, self._working_on(lane), self._usable_slots()
        running = sum(len(slot.jobs) if lane.is_async else 1 for slot in working)
        if (room := self._concurrency - running) <= 0:
            return False
        slot, most = None, min(_MAX_CHUNK, math.ceil(len(queue) / self._size / 8))
        if lane.is_async:  # its calls share an event loop: all the same one, unless they are `spread`
            share = math.ceil(min(self._concurrency, len(queue) + running) / len(usable))
            share = share if lane.source.spread else self._concurrency
            sharing = (x for x in working if x in usable and not next(iter(x.jobs.values())).alone)
            slot = None if queue[0].alone else next((x for x in sharing if len(x.jobs) < share), None)
            most = min(room, share - len(slot.jobs) if slot else share)
        if not (slot := slot or next((each for each in usable if not each.jobs), None)):
            return False
        jobs, was_idle = [queue.popleft()], not slot.jobs
        while queue and len(jobs) < most and not (jobs[0].alone or queue[0].alone):
            jobs.append(queue.popleft())
        slot.lane = lane
        slot.jobs |= {job.call.number: job for job in jobs}
        slot.process.send([job.call for job in jobs])
        if was_idle:
            self._restart_clock(slot)
        return True

    def _working_on(self, lane: _Lane) -> list[_Slot]:
        return [slot for slot in self._slots if slot.jobs and slot.lane is lane]

    def _usable_slots(self) -> list[_Slot]:
        """Replace the processes that are missing, and return those that may get calls.

        A new one gets none while another is ready, since it may wait long for a node.
        """
        slots = [slot for slot in self._slots if not slot.retired]
        slots += [self._new_slot() for _ in range(self._size - len(slots))]
        return [slot for slot in slots if slot.ready] or slots

    def _new_slot(self) -> _Slot:
        self._slots.append(_Slot(self._start_process(), deadline=time.monotonic() + IMPORT_LIMIT_S))
        return self._slots[-1]

    def _lose(self, slot: _Slot, failure: Failure) -> None:
        """The call that is to blame fails, and the process's other calls are queued again."""
        if not (jobs := self._remove(slot)):
            return
        blamed = 1
        if not slot.ready:  # a process that no longer imports the plugins would fare no better with the rest
            blamed, failure = len(jobs), replace(failure, outage=True)  # it has seen none of their inputs
        elif (ending := slot.process.end()).outage:  # its node is lost, which also explains a timeout
            if time.monotonic() > max(losses := jobs[0].nodes_lost_at, default=-math.inf) + _ONE_LOSS_S:
                losses.append(time.monotonic())
            blamed, failure = int(len(losses) >= _MAX_LOST_NODES), ending
        elif slot.lane.is_async and len(jobs) > 1:  # it may be any of them
            blamed, jobs = 0, [replace(job, alone=True) for job in jobs]
        for job in jobs[:blamed]:
            slot.lane.finish(job, replace(failure, is_second_loss=job.alone))
        slot.lane.queue.extend(jobs[blamed:])

    def _remove(self, slot: _Slot) -> list[_Job]:
        self._slots.remove(slot)
        slot.process.end()
        return list(slot.jobs.values())

    def _give_up(self, lane: _Lane) -> None:
        """Thousands of calls that each run out of time would take hours to stop the run."""
        for slot in self._working_on(lane):
            lane.queue += self._remove(slot)
        # These calls have not had their turn, so their inputs are not to blame.
        text = f"given up after {GIVE_UP_AFTER} calls without a result"
        while lane.queue:
            lane.queue.pop().future.set_result(Failure(text, timed_out=True, outage=True))


def _slow_import() -> Failure:
    return Failure(f"importing it took more than {IMPORT_LIMIT_S} s")
