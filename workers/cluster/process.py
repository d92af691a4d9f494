"""What runs in a worker's process around the `Worker`: its log, its rendezvous and its profiler."""

import gc
import os
import socket
import time
from contextlib import suppress
from datetime import timedelta
from pathlib import Path
from typing import Any

import ray
import torch

from models.errors import UserError
from workers.memory.resolve import MemorySettings, resolve_memory
from workers.spec import WorkerSpec

_STORAGE_WAIT_S = 10  # network file systems show new files late
_held: dict[str, Any] = {}


def node() -> str:
    return ray.get_runtime_context().get_node_id()


def open_log(marker: Path, rank: int) -> None:
    """Send all output to a file beside `marker`, which the controller has just made."""
    deadline = time.monotonic() + _STORAGE_WAIT_S
    while not marker.exists():
        if time.monotonic() > deadline:
            raise UserError(
                f"run.dir: the node {socket.gethostname()} ({ray.util.get_node_ip_address()}) cannot see "
                f"{marker.parent}. Choose storage that every node has under the same path."
            )
        time.sleep(0.2)
    with (marker.parent / f"worker_{rank}.log").open("ab") as log:
        for stream in (1, 2):
            os.dup2(log.fileno(), stream)


def listen() -> tuple[str, int]:
    """Rank 0 opens the rendezvous on its node's address. Left to torch it would be on every interface."""
    host = ray.util.get_node_ip_address()
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    _held["listener"] = socket.create_server((host, 0), family=family)
    return host, _held["listener"].getsockname()[1]


def settle_memory(spec: WorkerSpec, size: int, actual: int, named: int) -> MemorySettings:
    gc.disable()  # this may import Megatron; `start` follows, and switches it on again
    return resolve_memory(spec, size, actual, named)


def start(
    spec: WorkerSpec, rank: int, size: int, neighbours: int, rendezvous: tuple[str, int], timeout_s: float
) -> int:
    """Returns the data-parallel rank. `neighbours` counts the workers that share this node's cores."""
    os.environ.update(RANK=str(rank), LOCAL_RANK="0", WORLD_SIZE=str(size))
    os.environ.setdefault("VLLM_HOST_IP", ray.util.get_node_ip_address())
    share_cores(neighbours)
    gc.disable()  # the imports make a million objects that live for the whole run
    from workers.worker import Worker, join_groups

    listener = _held.pop("listener").detach() if rank == 0 else None
    timeout = timedelta(seconds=timeout_s)
    store = torch.distributed.TCPStore(*rendezvous, size, rank == 0, timeout, master_listen_fd=listener)
    join_groups(store, rank, size, spec.parallel, timeout_s)
    _held["worker"] = Worker(spec)
    gc.freeze()
    gc.enable()
    return _held["worker"].replica()


def share_cores(neighbours: int) -> None:
    cores = len(os.sched_getaffinity(0))
    torch.set_num_threads(1 if torch.cuda.is_available() else max(1, cores // neighbours))
    if neighbours > 1 and not torch.cuda.is_available():
        # Otherwise Gloo's polling thread pre-empts the thread whose lock it then spins on.
        with suppress(OSError):
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def call(verb: str, *arguments: Any) -> Any:
    label = f"{verb} {arguments[0]}" if arguments and isinstance(arguments[0], str) else verb
    with torch.profiler.record_function(label):
        result = getattr(_held["worker"], verb)(*arguments)
    if verb == "train" and not _held.get("compiled"):
        # The compiler's objects live on too, and on a GPU every sleep of the engine runs a full collection.
        _held["compiled"] = True
        gc.collect()
        gc.freeze()
    return result


def start_profile() -> None:
    _held["profile"] = torch.profiler.profile()
    _held["profile"].start()


def stop_profile(file: Path) -> None:
    profile = _held.pop("profile")
    profile.stop()
    profile.export_chrome_trace(str(file))
