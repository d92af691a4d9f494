"""Joining a Ray cluster, or starting a private one that stays on loopback."""

import logging
import os
import site
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from unittest.mock import patch

import ray
import torch
from ray._private import ray_constants

from models.errors import UserError
from workers.cluster.environment import forwarded
from workers.settings import ClusterSettings

_PRIVATE = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # else Ray 2.61 swaps 127.0.0.1 for the host's address
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:1",  # it can report even that reports are off
    "THP_MEM_ALLOC_ENABLE": "1",  # large CPU tensors on huge pages, which saves most page faults
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
}


@dataclass(frozen=True)
class Cluster:
    settings: ClusterSettings
    workers: int
    on_gpus: bool
    environment: dict[str, str]  # for the workers' processes


def address_of(settings: ClusterSettings) -> str | None:
    """Ray sets `RAY_ADDRESS` for a submitted job."""
    address = settings.address or os.environ.get("RAY_ADDRESS")
    return None if address in ("", "local") else address


def is_temporary(path: Path) -> bool:
    """Whether this lies in Ray's copy of a job's working directory, which is deleted with the job."""
    return "working_dir_files" in path.resolve().parts


@contextmanager
def connect(settings: ClusterSettings, workers: int) -> Iterator[Cluster]:
    quiet = {"log_to_driver": False, "logging_level": logging.ERROR}
    with ExitStack() as stack:
        if address := address_of(settings):
            environment = forwarded()
            stack.callback(ray.shutdown)
            try:
                ray.init(address, **quiet)
            except (ConnectionError, ValueError) as error:
                raise UserError(f"cluster.address: cannot join {address}: {error}") from error
        else:
            environment = {"HOME": str(Path.home())}
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="rlhf", dir="/tmp")))
            stack.enter_context(patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False))
            stack.callback(ray.shutdown)
            with patch.dict(os.environ, private_environment(folder)):
                ray.init(
                    "local",
                    num_cpus=workers,  # only a count: workers may share cores
                    num_gpus=local_gpus(settings),
                    include_dashboard=False,
                    _temp_dir=str(folder),  # short, since it holds Unix sockets
                    **quiet,
                )
            stack.enter_context(_guardian(folder))
            stack.callback(ray.shutdown)  # ahead of the guardian; the one above is for a failed start
        has_gpus = ray.cluster_resources().get("GPU", 0) > 0
        on_gpus = has_gpus if settings.device == "auto" else settings.device == "cuda"
        yield Cluster(settings, workers, on_gpus, environment)


def private_environment(home: Path) -> dict[str, str]:
    """Ray 2.61 asks cloud metadata services who hosts it, unless its home has a cluster config."""
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    return _PRIVATE | {"HOME": str(home), "PYTHONUSERBASE": site.getuserbase()}


def local_gpus(settings: ClusterSettings) -> int:
    return 0 if settings.device == "cpu" else torch.cuda.device_count()


def _guardian(folder: Path) -> subprocess.Popen:
    """Leaving it as a context closes its input and waits for it."""
    started = ray._private.worker._global_node.all_processes.values()
    pids = [str(info.process.pid) for infos in started for info in infos]
    script = Path(__file__).with_name("guardian.py")
    return subprocess.Popen(
        [sys.executable, "-P", script, folder, *pids], stdin=subprocess.PIPE, start_new_session=True
    )
