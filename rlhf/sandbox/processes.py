"""The processes below this one, read from /proc: what they use together, and ending them all."""

import ctypes
import os
import resource
import signal
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

_PR_SET_CHILD_SUBREAPER = 36
_TICKS_PER_S = os.sysconf("SC_CLK_TCK")
_STATE, _PARENT, _CPU_TIMES, _RESIDENT_PAGES = 0, 1, slice(11, 15), 21  # among the fields after the name
_GONE = (FileNotFoundError, ProcessLookupError)


class Usage(NamedTuple):
    cpu_s: float
    resident_bytes: int  # a shared page counts for each process that has it
    threads: int
    is_asleep: bool  # no thread runs, or waits for a core or a disk


class Descendants:
    """All that this process starts from now on. It adopts their orphans, so none can leave.

    psutil would read every process of the machine each time. This reads only those that are new.
    """

    def __init__(self) -> None:
        if ctypes.CDLL(None, use_errno=True).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0):
            raise OSError(ctypes.get_errno(), "cannot adopt orphaned processes")
        self._ours, self._others = [os.getpid()], _all_pids() - {os.getpid()}
        self.exit_codes: dict[int, int] = {}

    def pids(self) -> list[int]:
        """Parents come before their children."""
        alive = _all_pids()
        self._ours = [pid for pid in self._ours if pid in alive]
        self._others &= alive
        for pid in sorted(alive.difference(self._others, self._ours)):
            with suppress(*_GONE, PermissionError):
                parent = int(_fields(f"/proc/{pid}/stat")[_PARENT])
                if parent in self._ours:
                    self._ours.append(pid)
                elif parent in self._others or not parent:  # else it has just lost its parent: look again
                    self._others.add(pid)
        return self._ours[1:]

    def usage(self) -> Usage:
        ticks = resident = threads = 0
        states = []
        for pid in self.pids():
            with suppress(*_GONE):
                ticks += sum(map(int, _fields(f"/proc/{pid}/stat")[_CPU_TIMES]))
                own = list(_threads_of(pid).values())
                resident += _resident_bytes(own)
                threads += len(own)
                states += [each[_STATE] for each in own]
        # sandlock's threads, in this process, make system calls for the command.
        states += [each[_STATE] for thread, each in _threads_of(os.getpid()).items() if thread != os.getpid()]
        cpu_s = ticks / _TICKS_PER_S + os.times().children_user + os.times().children_system
        return Usage(cpu_s, resident, threads, {b"R", b"D"}.isdisjoint(states))

    def proportional_bytes(self) -> int:
        """Their memory, in which a shared page counts once. It is slow to find out."""
        total = 0
        for pid in self._ours[1:]:
            try:
                words = Path(f"/proc/{pid}/smaps_rollup").read_text().split()
                total += int(words[words.index("Pss:") + 1]) << 10
            except (OSError, ValueError):  # it hides its pages, or its first thread has ended
                with suppress(*_GONE):
                    total += _resident_bytes(_threads_of(pid).values())
        return total

    def deleted_bytes(self) -> int:
        """The size of the files that they keep open, and that no folder lists any longer."""
        sizes = {}
        for pid in self._ours[1:]:
            with suppress(OSError), os.scandir(f"/proc/{pid}/fd") as descriptors:
                for descriptor in descriptors:
                    with suppress(OSError):
                        if not (status := descriptor.stat()).st_nlink:
                            sizes[status.st_ino] = status.st_size
        return sum(sizes.values())

    def reap(self) -> bool:
        """Collect the exit codes of the children that have ended. Returns whether any other is left."""
        try:
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                self.exit_codes[ended[0]] = os.waitstatus_to_exitcode(ended[1])
        except ChildProcessError:
            return False
        return True

    def kill(self) -> None:
        began = time.monotonic()
        while self.reap():
            if time.monotonic() - began > 0.1:  # one of ours may have the id that another's once had
                self._others.clear()
            for pid in self.pids():
                with suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
            time.sleep(0.001)


def _all_pids() -> set[int]:
    return set(map(int, filter(str.isdigit, os.listdir("/proc"))))  # noqa: PTH208 (three times as fast)


def _resident_bytes(threads: Iterable[list[bytes]]) -> int:
    """Of one process, whose first thread may have ended."""
    return max((int(each[_RESIDENT_PAGES]) for each in threads), default=0) * resource.getpagesize()


def _threads_of(pid: int) -> dict[int, list[bytes]]:
    threads = {}
    for thread in Path(f"/proc/{pid}/task").iterdir():
        with suppress(*_GONE):
            threads[int(thread.name)] = _fields(f"{thread}/stat")
    return threads


def _fields(stat_file: str) -> list[bytes]:
    """Those after the name, which the process chooses and which may hold anything."""
    return Path(stat_file).read_bytes().rpartition(b")")[2].split()
