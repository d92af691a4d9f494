"""Who holds a rank's device. The engine and the trainer's roles take turns, by sleeping and offloading."""

import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Protocol

import torch

from workers.offload import Offload, return_freed_memory


class Sleeper(Protocol):
    def sleep(self) -> None: ...


class Colocation:
    def __init__(self, offload_idle: bool, engine: Sleeper | None = None) -> None:
        """With `offload_idle`, a role's weights wait in host memory while another has the device."""
        self.device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        self._offload_idle, self._engine = offload_idle, engine
        self._weights: dict[str, Offload] = {}
        self._optimizers: list[Offload] = []
        self.park_gradients: dict[str, Callable[[], None]] = {}  # for each trained role
        self._peak_gpu_bytes, self._sleep_s = 0, 0.0

    def add(self, role: str, weights: Offload, optimizer: Offload | None = None) -> None:
        """A role that has just been built. The `optimizer` state, if given, is offloaded outside training."""
        self._weights[role] = weights
        self._optimizers += [optimizer] if optimizer else []
        self.offload_optimizers()
        self._offload_all_but(None)
        return_freed_memory()

    @contextmanager
    def held_by(self, role: str, training: bool = False) -> Iterator[None]:
        """Put the engine to sleep, and bring the role's weights to the device.

        Optimizer state that an update has left on the device stays only for further `training`.
        Gradients that wait for an optimizer step stay only for the training of their own role.
        """
        self._note_gpu_memory()
        if self._engine:
            start = time.perf_counter()
            self._engine.sleep()
            self._sleep_s += time.perf_counter() - start
        if not training:
            self.offload_optimizers()
        for name, park in self.park_gradients.items():
            if name != role or not training:
                park()
        self._offload_all_but(role)
        self._weights[role].to_device()
        yield
        self._note_gpu_memory()

    def make_room_for_engine(self, keep: str | None = None) -> None:
        """Offload all roles but one, and empty torch's cache, since vLLM takes memory from the driver."""
        self.offload_optimizers()
        self._offload_all_but(keep)
        return_freed_memory()

    def offload_optimizers(self) -> None:
        for state in self._optimizers:
            state.to_host()

    def usage(self) -> dict[str, float]:
        """The peak memory and the time spent putting the engine to sleep, since this was last asked."""
        self._note_gpu_memory()
        peak = self._peak_gpu_bytes if torch.cuda.is_available() else _take_peak_resident_bytes()
        usage = {"peak_memory_gib": peak / 2**30, "sleep_s": self._sleep_s}
        self._peak_gpu_bytes, self._sleep_s = 0, 0.0
        return usage

    def _offload_all_but(self, role: str | None) -> None:
        for name, weights in self._weights.items():
            if name != role and self._offload_idle:
                weights.to_host()

    def _note_gpu_memory(self) -> None:
        """Torch keeps the memory that it has used, so after a phase this is the phase's peak."""
        if torch.cuda.is_available():
            free, total = torch.cuda.mem_get_info()
            self._peak_gpu_bytes = max(self._peak_gpu_bytes, total - free)


def _take_peak_resident_bytes() -> int:
    """The kernel's high-water mark for this process, which is then reset."""
    (kib,) = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    with suppress(OSError):  # some sandboxes refuse the reset; the peak is then the whole run's
        Path("/proc/self/clear_refs").write_text("5")
    return int(kib) * 1024
