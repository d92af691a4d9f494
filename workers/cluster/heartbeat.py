"""Telling a hang from a slow phase. Each rank reports how long it has done nothing, with its stacks."""

import faulthandler
import json
import sys
import threading
import time
import traceback
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil
from ray.experimental.internal_kv import internal_kv_get_gcs_client

from workers import progress

_NAMESPACE = b"rlhf"
_LOOKS_PER_BEAT = 5
_HEAD_TIMEOUT_S = 5
_LEAST_BYTES, _LEAST_CPU_SHARE = 2**16, 0.1  # between two looks, of what counts as work


def beat_s(stall_s: float) -> float:
    return min(5, stall_s / 10)


def start_beating(key: str, stall_s: float, on_gpu: bool) -> None:
    """Call this on the thread that does the rank's work."""
    activity = _Activity(threading.current_thread(), on_gpu)
    head = internal_kv_get_gcs_client()

    def beat() -> None:
        while True:
            # A rank that is stuck while it holds the GIL stops beating. This dump needs no GIL.
            faulthandler.dump_traceback_later(0.8 * stall_s, file=2)
            for _ in range(_LOOKS_PER_BEAT):
                time.sleep(beat_s(stall_s) / _LOOKS_PER_BEAT)
                activity.look()
            report = {
                "time": time.time(),
                "idle_s": activity.idle_s,
                "stacks": _stacks(),
                "done": progress.share,
            }
            with suppress(Exception):  # the controller notices if Ray's head is gone
                head.internal_kv_put(
                    key.encode(), json.dumps(report).encode(), True, _NAMESPACE, _HEAD_TIMEOUT_S
                )

    threading.Thread(target=beat, name="heartbeat", daemon=True).start()


class _Activity:
    """A rank works if its Python code moves on, if it reads or writes, or if it or a compiler computes.

    On a GPU its own computing does not count, since a wait for the device spins.
    """

    def __init__(self, thread: threading.Thread, on_gpu: bool) -> None:
        self._thread, self._on_gpu, self._process = thread, on_gpu, psutil.Process()
        self._instruction = 0
        self._bytes = self._cpu_s = 0.0
        self._looked = self._worked = time.monotonic()

    @property
    def idle_s(self) -> float:
        return self._looked - self._worked

    def look(self) -> None:
        now, moved_bytes, cpu_s = time.monotonic(), self._moved_bytes(), self._cpu_time()
        if (
            self._has_moved_on()
            or moved_bytes - self._bytes > _LEAST_BYTES
            or abs(cpu_s - self._cpu_s) > _LEAST_CPU_SHARE * (now - self._looked)
            or self._process.status() == psutil.STATUS_DISK_SLEEP
        ):
            self._worked = now
        self._bytes, self._cpu_s, self._looked = moved_bytes, cpu_s, now

    def _has_moved_on(self) -> bool:
        """Whether the thread is in another call, or at another instruction, than at the last look.

        A frame is marked and not kept, since it would keep its callers' tensors alive.
        """
        frame = sys._current_frames().get(self._thread.ident or 0)
        if frame is None:
            return False
        has_moved = frame.f_trace_lines or frame.f_lasti != self._instruction
        frame.f_trace_lines, self._instruction = False, frame.f_lasti  # every new frame has True
        return has_moved

    def _moved_bytes(self) -> int:
        with suppress(psutil.Error, OSError, AttributeError):  # not every sandbox counts them
            counters = self._process.io_counters()
            return counters.read_bytes + counters.write_chars
        return 0

    def _cpu_time(self) -> float:
        seconds = 0.0
        if not self._on_gpu:
            seconds = time.clock_gettime(time.pthread_getcpuclockid(self._thread.ident or 0))
        for child in _descendants(self._process.pid):
            with suppress(psutil.Error):
                seconds += sum(psutil.Process(child).cpu_times()[:2])
        return seconds


def _descendants(pid: int) -> list[int]:
    """Unlike psutil's search, this does not read every process of the machine."""
    children: list[int] = []
    with suppress(OSError):
        children = list(map(int, Path(f"/proc/{pid}/task/{pid}/children").read_text().split()))
    return children + [each for child in children for each in _descendants(child)]


def _stacks() -> str:
    names = {thread.ident: thread.name for thread in threading.enumerate()}
    return "".join(
        f"Thread {names.get(ident, ident)}:\n{''.join(traceback.format_stack(frame))}"
        for ident, frame in sys._current_frames().items()
        if ident != threading.get_ident()
    )


class Listener:
    """The controller's side. It compares no clocks of two machines."""

    def __init__(self, keys: list[str]) -> None:
        self._keys = [key.encode() for key in keys]
        self._reports: dict[int, dict[str, Any]] = {}
        self._heard = dict.fromkeys(range(len(keys)), time.monotonic())  # when each last said something new

    def listen(self) -> None:
        """Fetch the newest reports. Raises if Ray's head does not answer."""
        found = internal_kv_get_gcs_client().internal_kv_multi_get(self._keys, _NAMESPACE, _HEAD_TIMEOUT_S)
        for rank, key in enumerate(self._keys):
            if key in found and (report := json.loads(found[key])) != self._reports.get(rank):
                self._reports[rank], self._heard[rank] = report, time.monotonic()

    def silent_for(self, seconds: float) -> list[int]:
        """The ranks that have sent no heartbeat for so long."""
        return [rank for rank, heard in self._heard.items() if time.monotonic() - heard > seconds]

    def are_idle_for(self, seconds: float, ranks: Iterable[int]) -> bool:
        return all(self._reports.get(rank, {}).get("idle_s", 0) > seconds for rank in ranks)

    def share_done(self) -> float:
        """Of their present call, by the slowest rank that has begun it."""
        return min(filter(None, (each["done"] for each in list(self._reports.values()))), default=0)

    def stacks(self) -> str:
        return "".join(f"Rank {rank}\n{each['stacks']}\n" for rank, each in sorted(self._reports.items()))

    def close(self) -> None:
        prefix = self._keys[0].rpartition(b"/")[0]
        internal_kv_get_gcs_client().internal_kv_del(prefix, True, _NAMESPACE, _HEAD_TIMEOUT_S)
