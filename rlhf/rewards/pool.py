"""Processes that run reward functions, each replaced when it hangs or dies.

Pools built on multiprocessing, Pebble among them, either fork the controller with its threads or import its
main module again in every process. These start as fresh interpreters.
"""

import math
import os
import signal
import socket
import struct
import subprocess
import sys
import threading
import time
from collections import Counter, deque
from collections.abc import Sequence
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

from models.errors import UserError
from rlhf.packages import ROOT
from rlhf.rewards.contracts import Signature
from rlhf.rewards.remote import BACK_OFF_S, is_url
from rlhf.rewards.runner import Call, Failure, Outcome, Setup

IMPORT_LIMIT_S = 600
LOG_BYTES = 4 << 20
GIVE_UP_AFTER = 32  # timeouts of a function that has not answered once in this step
_GRACE_S = 1.0  # for an async function's own timeout to come first
_MAX_JOB = 64  # calls
_SERVE = (
    "import sys; sys.path.insert(0, sys.argv[1]); import rlhf.rewards.runner as r; r.serve(int(sys.argv[2]))"
)
# The read returns when the controller is gone, however it went. A thread in the process itself could not
# act on that while a function holds the GIL.
_GUARD = "trap '' INT TERM HUP; read _; kill -KILL 0"

type Job = list[int]  # indices of calls of one function


class _Process:
    """An interpreter, with whatever it starts and its guard, in a process group of their own."""

    def __init__(self, setup: Setup, output: int) -> None:
        ours, theirs = socket.socketpair()
        for option in socket.SO_SNDTIMEO, socket.SO_RCVTIMEO:  # against a process frozen in mid-message
            ours.setsockopt(socket.SOL_SOCKET, option, struct.pack("ll", 60, 0))
        ours.setblocking(True)
        self._guard = subprocess.Popen(["/bin/sh", "-c", _GUARD], stdin=subprocess.PIPE, process_group=0)
        with theirs:
            self.child = subprocess.Popen(
                [sys.executable, "-u", "-P", "-c", _SERVE, str(ROOT), str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                pass_fds=[theirs.fileno()],
                process_group=self._guard.pid,
            )
        self.connection = Connection(ours.detach())
        self.send((setup, sys.path))
        self.ready = False
        self.deadline = time.monotonic() + IMPORT_LIMIT_S
        self.job: Job = []
        self.unanswered: dict[int, None] = {}  # of the job, in order

    def send(self, message: Any) -> None:
        with suppress(OSError):  # the next receive tells of it
            self.connection.send(message)

    def receive(self) -> Any:
        try:
            return self.connection.recv()
        except (EOFError, OSError):
            with suppress(subprocess.TimeoutExpired):
                self.child.wait(_GRACE_S)
            code = self.child.returncode or 0
            how = f"signal {-code} ({signal.strsignal(-code)})" if code < 0 else f"status {code}"
            return Failure(f"the function's process ended with {how}")

    def kill(self) -> None:
        os.killpg(self._guard.pid, signal.SIGKILL)  # the id is ours until the guard is waited for
        self.child.kill()  # in case it has left the group
        self.connection.close()
        self._guard.communicate()
        with suppress(subprocess.TimeoutExpired):
            self.child.wait(10)


class Pool:
    def __init__(self, setup: Setup, size: int, log: Path | None) -> None:
        self._setup, self._size = setup, size
        self._processes: list[_Process] = []
        self._copier: threading.Thread | None
        self._output, self._copier = _start_log(log) if log else (os.dup(2), None)
        try:
            for _ in range(size):
                self._processes.append(_Process(setup, self._output))
            for process in self._processes:
                answered = process.connection.poll(IMPORT_LIMIT_S)
                message = process.receive() if answered else _slow_import()
                if isinstance(message, Failure):
                    prefix = "" if message.text.startswith("reward.fn") else "reward.fn does not import: "
                    raise UserError(prefix + message.text)
                self.signatures: list[Signature] = message
                process.ready = True
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        while self._processes:
            self._processes.pop().kill()
        os.close(self._output)
        if self._copier:
            self._copier.join(_GRACE_S)

    def run(self, calls: Sequence[Call]) -> list[Outcome]:
        self._calls, self._queue = calls, deque(self._jobs(calls))
        self._outcomes: dict[int, Outcome] = {}
        self._timeouts: Counter[int] = Counter()
        self._answered: set[int] = set()
        try:
            while len(self._outcomes) < len(calls):
                self._hand_out()
                busy = [process for process in self._processes if process.unanswered]
                patience = min(process.deadline for process in busy) - time.monotonic()
                speaking = wait([process.connection for process in busy], max(patience, 0))
                for process in busy:
                    if process.connection in speaking:
                        self._hear(process, process.receive())
                    elif time.monotonic() > process.deadline and not process.connection.poll():
                        late = Failure.timeout(self._setup.timeout_s) if process.ready else _slow_import()
                        self._hear(process, late)
                self._give_up_on_the_silent()
        finally:  # after an interruption, late results must not be taken for those of the next run
            for process in [process for process in self._processes if process.unanswered]:
                self._remove(process)
        return [self._outcomes[index] for index in range(len(calls))]

    def _jobs(self, calls: Sequence[Call]) -> list[Job]:
        jobs: list[Job] = []
        for function, signature in enumerate(self.signatures):
            own = [index for index, call in enumerate(calls) if call.function == function]
            if own and signature.is_async:
                jobs.insert(0, own)  # first, so that its waiting overlaps the others' work
            elif own:
                size = min(_MAX_JOB, math.ceil(len(own) / self._size / 8))
                jobs += [own[start : start + size] for start in range(0, len(own), size)]
        return jobs

    def _function(self, job: Job) -> int:
        return self._calls[job[0]].function

    def _width(self, job: Job) -> int:
        """How many of the job's calls are under way at once."""
        return min(len(job), self._setup.concurrency) if self.signatures[self._function(job)].is_async else 1

    def _hand_out(self) -> None:
        while self._queue:
            running = [process.job for process in self._processes if process.unanswered]
            if len(running) == self._size:
                return
            load: Counter[int] = Counter()
            for job in running:
                load[self._function(job)] += self._width(job)
            limit = self._setup.concurrency
            job = next(
                (job for job in self._queue if load[self._function(job)] + self._width(job) <= limit), []
            )
            if not job:
                return
            self._queue.remove(job)
            process = self._idle_process()
            process.job, process.unanswered = job, dict.fromkeys(job)
            if process.ready:
                self._start(process)

    def _idle_process(self) -> _Process:
        for process in [process for process in self._processes if not process.unanswered]:
            if process.child.poll() is None:
                return process
            self._remove(process)
        self._processes.append(_Process(self._setup, self._output))
        return self._processes[-1]

    def _start(self, process: _Process) -> None:
        process.send([self._calls[index] for index in process.job])
        self._restart_clock(process)

    def _restart_clock(self, process: _Process) -> None:
        function, limit = self._function(process.job), self._setup.timeout_s
        if is_url(self._setup.entries[function]):
            limit += sum(limit + pause for pause in BACK_OFF_S)
        process.deadline = time.monotonic() + limit + _GRACE_S * self.signatures[function].is_async

    def _hear(self, process: _Process, message: Any) -> None:
        if isinstance(message, Failure):
            self._lose(process, message)
        elif not process.ready:
            process.ready = True
            self._start(process)
        else:
            index = process.job[message[0]]
            del process.unanswered[index]
            self._record(index, message[1])
            self._restart_clock(process)

    def _lose(self, process: _Process, failure: Failure) -> None:
        self._remove(process)
        left = list(process.unanswered)
        # A process that no longer imports the functions would fare no better with the rest.
        width = self._width(left) if process.ready else len(left)
        suspects, rest = left[:width], left[width:]
        if process.ready and width > 1:  # any of them may be to blame, so each runs again on its own
            self._queue += [[index] for index in suspects]
        else:
            for index in suspects:
                self._record(index, failure)
        if rest:
            self._queue.append(rest)

    def _record(self, index: int, outcome: Outcome) -> None:
        self._outcomes[index] = outcome
        if isinstance(outcome, Failure) and outcome.timed_out:
            self._timeouts[self._calls[index].function] += 1
        else:
            self._answered.add(self._calls[index].function)

    def _give_up_on_the_silent(self) -> None:
        """Thousands of calls that each run out of time would take hours to stop the run."""
        for function in [each for each, count in self._timeouts.items() if count >= GIVE_UP_AFTER]:
            del self._timeouts[function]
            if function in self._answered:
                continue
            for process in [each for each in self._processes if each.unanswered]:
                if self._function(process.job) == function:
                    self._remove(process)
            self._queue = deque(job for job in self._queue if self._function(job) != function)
            failure = Failure(f"given up after {GIVE_UP_AFTER} calls without a result", divisible=False)
            for index, call in enumerate(self._calls):
                if call.function == function:
                    self._outcomes.setdefault(index, failure)

    def _remove(self, process: _Process) -> None:
        self._processes.remove(process)
        process.kill()


def _slow_import() -> Failure:
    return Failure(f"importing it took more than {IMPORT_LIMIT_S} s")


def _start_log(log: Path) -> tuple[int, threading.Thread]:
    """A descriptor whose output goes to `log`. A full log becomes `log.1`, in place of the one before."""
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
    thread = threading.Thread(target=copy, daemon=True)
    thread.start()
    return sink, thread
