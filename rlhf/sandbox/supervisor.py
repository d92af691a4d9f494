"""The process that watches one local command: it feeds it, reads it, holds it to its limits and ends it.

It is not the caller's process, whose event loop may be blocked, and which may be killed. A small server forks
one for each command, which costs a millisecond where a new interpreter would cost fifty.
"""

import ctypes
import math
import os
import pickle
import resource
import selectors
import signal
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from importlib import import_module
from pathlib import Path

from rlhf.sandbox import folder as folders
from rlhf.sandbox.command import WALL_CLOCK_FACTOR, Command, Limit, Result
from rlhf.sandbox.launch import CannotStart, Started
from rlhf.sandbox.processes import Descendants

_POLL_S, _POLL_OF_WAITING_AGENT_S = 0.05, 0.25
_OPEN_FILES = 1024
_ADDR_NO_RANDOMIZE = 0x40000
# A scheduler signals every process of a job. Commands would inherit SIG_IGN, but inherit no handler.
_UNHEEDED = "SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2", "SIGPIPE", "SIGXFSZ"

type Start = Callable[[Command, Path], Started]


def serve(backend: str, owner: int) -> None:
    """Fork a supervisor for each connection that arrives on standard input, until the `owner` is gone."""
    for name in _UNHEEDED:
        signal.signal(getattr(signal, name), lambda *_: None)
    start, descendants = import_module(f"rlhf.sandbox.{backend}").start, Descendants()
    folders.remove_abandoned()
    requests = socket.socket(fileno=0)
    while descriptors := socket.recv_fds(requests, 1, 1)[1]:
        # If no process can be had, the caller finds its connection closed.
        with socket.socket(fileno=descriptors[0]) as connection, suppress(OSError):
            if not os.fork():
                try:
                    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
                    _supervise(connection, start)
                finally:
                    os._exit(0)
        descendants.reap()
        descendants.exit_codes.clear()
    descendants.kill()
    folders.remove_abandoned(ended=owner)


def _supervise(connection: socket.socket, start: Start) -> None:
    """Answer one command with its `Result`, or with the text of why it could not be run."""
    connection.setblocking(True)
    command, folder = pickle.load(connection.makefile("rb"))
    descendants = Descendants()
    answer: Result | str
    try:
        _prepare_inheritance()
        folders.unlock(folder)
        meter = _Meter(command, folder, descendants)
        started = start(command, folder)
        meter.set_limits(started.own_processes)
        if started.listener:
            with started.listener:
                socket.send_fds(connection, [b"."], [started.listener.fileno()])
        answer = _watch(command, started, meter, descendants, connection)
    except Exception as error:
        answer = str(error) if isinstance(error, CannotStart | OSError) else repr(error)
    finally:
        descendants.kill()
    connection.sendall(pickle.dumps(answer))


def _prepare_inheritance() -> None:
    os.umask(0o022)
    ctypes.CDLL(None).personality(_ADDR_NO_RANDOMIZE)  # objects print the same address, where it is allowed
    with suppress(OSError):  # a machine that runs out of memory should end the command, and not the trainer
        Path("/proc/self/oom_score_adj").write_text("1000")


class _Meter:
    """The kernel holds each process to the limits. This holds all of them together, by measuring them."""

    def __init__(self, command: Command, folder: Path, descendants: Descendants) -> None:
        self._command, self._folder, self._descendants = command, folder, descendants
        self._most_disk = max(command.disk_bytes, folders.size(folder))  # a full sandbox can still be tidied
        self._most_threads = command.max_processes
        self._asleep_s, self._poll_s, self._next_walk = 0.0, _POLL_S, 0.0
        self._began = self.next_poll = math.inf

    def set_limits(self, own_processes: int) -> None:
        """Set the kernel's limits on the held command, and start its time."""
        command = self._command
        limits = {
            resource.RLIMIT_DATA: command.memory_bytes,
            resource.RLIMIT_FSIZE: command.disk_bytes if self._most_disk == command.disk_bytes else 0,
            resource.RLIMIT_CPU: math.ceil(command.timeout_s) + 5,  # in case this process is killed
            resource.RLIMIT_NOFILE: _OPEN_FILES,
            resource.RLIMIT_CORE: 0,
        }
        if own_processes:  # it counts a namespace's processes, where only one of bubblewrap's two is
            limits[resource.RLIMIT_NPROC] = command.max_processes + 1
        for pid in self._descendants.pids():
            for kind, wanted in limits.items():
                hard = resource.getrlimit(kind)[1]
                value = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
                resource.prlimit(pid, kind, (value, value))
        self._most_threads += own_processes
        self._began = time.monotonic()
        self.next_poll = self._began + _POLL_S

    def poll(self) -> Limit | None:
        command, usage, now = self._command, self._descendants.usage(), time.monotonic()
        if command.has_endpoint:  # it waits for the model, and `agent.timeout_s` bounds any other sleep
            self._poll_s = _POLL_OF_WAITING_AGENT_S if usage.is_asleep else _POLL_S
        elif now - self._began > WALL_CLOCK_FACTOR * command.timeout_s:
            return "time"
        elif usage.is_asleep:
            self._asleep_s += self._poll_s
        self.next_poll = now + self._poll_s
        if usage.resident_bytes > command.memory_bytes and self._is_memory_full():
            return "memory"
        if usage.threads > self._most_threads:
            return "processes"
        if now >= self._next_walk:
            if self.is_disk_full():
                return "disk"
            self._next_walk = now + 5 * (time.monotonic() - now)  # many files take long to measure
        return "time" if usage.cpu_s + self._asleep_s > command.timeout_s else None

    def _is_memory_full(self) -> bool:
        """Measured twice: a process that ends during one reading passes its share to those still unread."""
        return all(self._descendants.proportional_bytes() > self._command.memory_bytes for _ in range(2))

    def is_disk_full(self) -> bool:
        return folders.size(self._folder) + self._descendants.deleted_bytes() > self._most_disk


def _watch(
    command: Command, started: Started, meter: _Meter, descendants: Descendants, caller: socket.socket
) -> Result:
    """Release the command, and serve its pipes until it ends, passes a limit or loses its caller."""
    process, unsent = started.process, memoryview(b"\n" + command.stdin)
    outputs = {process.stdout: bytearray(), process.stderr: bytearray()}
    selector = selectors.PollSelector()
    limit: Limit | None = None
    os.set_blocking(process.stdin.fileno(), False)
    selector.register(process.stdin, selectors.EVENT_WRITE)
    for source in caller, *outputs:
        selector.register(source, selectors.EVENT_READ)
    while not limit and descendants.reap() and process.pid not in descendants.exit_codes:
        is_ending = len(selector.get_map()) == 1
        for key, _ in selector.select(0.001 if is_ending else meter.next_poll - time.monotonic()):
            if key.fileobj is caller:
                raise CannotStart("it was cancelled")
            if key.events == selectors.EVENT_WRITE:
                try:
                    unsent = unsent[os.write(key.fd, unsent) :]
                except BlockingIOError:
                    continue
                except BrokenPipeError:
                    unsent = unsent[:0]
                if not unsent:
                    selector.unregister(process.stdin)
                    process.stdin.close()
            elif data := os.read(key.fd, 1 << 16):
                outputs[key.fileobj] += data
            else:
                selector.unregister(key.fileobj)
        if max(map(len, outputs.values())) > command.output_bytes:
            limit = "output"
        elif time.monotonic() >= meter.next_poll:
            limit = meter.poll()
    descendants.kill()
    for pipe, output in outputs.items():
        os.set_blocking(pipe.fileno(), False)
        output += pipe.read() or b""
    limit = limit or ("disk" if meter.is_disk_full() else None)
    stdout, stderr = map(bytes, outputs.values())
    return Result.of(descendants.exit_codes[process.pid], stdout, stderr, limit, command.output_bytes)
