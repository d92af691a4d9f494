"""A worker's process: its log, its rendezvous, the objects that it holds, and its profiler."""

import gc
import os
import socket
import tempfile
import time
from contextlib import AbstractContextManager, suppress
from datetime import timedelta
from pathlib import Path
from typing import Any

import ray
import torch

from models.errors import UserError
from models.files.storage import copy_file, private_cache
from workers.cluster.placement import Seat

_STORAGE_WAIT_S = 10  # network file systems show new files late
held: dict[str, Any] = {}  # what lasts from one call to the next, such as the `trainer` and the `engine`


def open_log(marker: Path, rank: int) -> None:
    """Send all output to a file beside `marker`, which the controller has just made."""
    deadline = time.monotonic() + _STORAGE_WAIT_S
    while not marker.exists():
        if time.monotonic() > deadline:
            raise UserError(
                f"run.dir: the node {Seat.here()} cannot see {marker.parent}. Choose storage that every "
                "node has under the same path, or a URL."
            )
        time.sleep(0.2)
    _write_output_to(marker.parent, rank)


def open_local_log(in_cache: Path, rank: int) -> None:
    """Send all output to a folder in this node's own cache."""
    (folder := private_cache() / in_cache).mkdir(parents=True, exist_ok=True)
    _write_output_to(folder, rank)


def _write_output_to(folder: Path, rank: int) -> None:
    with (folder / f"worker_{rank}.log").open("ab") as log:
        for stream in (1, 2):
            os.dup2(log.fileno(), stream)


def listen() -> tuple[str, int]:
    """Rank 0 opens the rendezvous on its node's address. Left to torch it would be on every interface."""
    host = ray.util.get_node_ip_address()
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    held["listener"] = socket.create_server((host, 0), family=family)
    return host, held["listener"].getsockname()[1]


def meet(address: tuple[str, int], rank: int, size: int, timeout_s: float) -> torch.distributed.Store:
    """The store through which the ranks find each other, at the address from `listen`."""
    listener = held.pop("listener").detach() if rank == 0 else None
    timeout = timedelta(seconds=timeout_s)
    return torch.distributed.TCPStore(*address, size, rank == 0, timeout, master_listen_fd=listener)


def join_world(store: torch.distributed.Store, rank: int, size: int, timeout_s: float) -> None:
    """Make torch's default process group."""
    backend, timeout = "nccl" if torch.cuda.is_available() else "gloo", timedelta(seconds=timeout_s)
    torch.distributed.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=timeout)


def share_cores(neighbours: int) -> None:
    cores = len(os.sched_getaffinity(0))
    torch.set_num_threads(1 if torch.cuda.is_available() else max(1, cores // neighbours))
    if neighbours > 1 and not torch.cuda.is_available():
        # Otherwise Gloo's polling thread pre-empts the thread whose lock it then spins on.
        with suppress(OSError):
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def phase(label: str) -> AbstractContextManager:
    """Names a span in the profiler's trace."""
    return torch.profiler.record_function(label)


def call(part: str, method: str, *arguments: Any) -> Any:
    """Call a method of the `trainer` or the `engine`."""
    role = f" {arguments[0]}" if arguments and isinstance(arguments[0], str) else ""
    with phase("generate" if part == "engine" else method + role):
        result = getattr(held[part], method)(*arguments)
    if method == "optim_step" and not held.get("compiled"):
        # The compiler's objects live on too, and on a GPU every sleep of the engine runs a full collection.
        held["compiled"] = True
        gc.collect()
        gc.freeze()
    return result


def start_profile() -> None:
    held["profile"] = torch.profiler.profile()
    held["profile"].start()


def stop_profile(file: Path) -> None:
    profile = held.pop("profile")
    profile.stop()
    with tempfile.TemporaryDirectory() as folder:  # `file` may be at a URL
        profile.export_chrome_trace(trace := f"{folder}/trace.json")
        copy_file(Path(trace), file)
