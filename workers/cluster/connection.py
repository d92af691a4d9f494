"""Joining a Ray cluster, or starting a private one that stays on loopback."""

import logging
import os
import secrets
import signal
import site
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from unittest.mock import patch

import ray
from ray._private import ray_constants
from ray._private.node import Node
from ray._private.state import state

from models.errors import UserError
from workers.cluster.environment import forwarded, is_submitted_job
from workers.settings import ClusterSettings

_PRIVATE = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # else Ray 2.61 swaps 127.0.0.1 for the host's address
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:1",  # it can report even that reports are off
    "THP_MEM_ALLOC_ENABLE": "1",  # large CPU tensors on huge pages, which saves most page faults
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
}
_VITAL = ("gcs_server", "raylet")
# A terminal or a scheduler sends these to every process, but Ray must outlive the run's last save.
_HELD_BACK = (signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)


@dataclass(frozen=True)
class Cluster:
    settings: ClusterSettings
    workers: int
    on_gpus: bool
    environment: dict[str, str]  # for the workers' processes
    own_processes: dict[str, subprocess.Popen]  # of a private Ray, by name
    warn: Callable[[str], None]  # tells the user

    def dead_parts(self) -> list[str]:
        """Those of a private Ray's processes without which it cannot work, and which have ended."""
        return [
            name
            for name, process in self.own_processes.items()
            if name in _VITAL and process.poll() is not None
        ]


def address_of(settings: ClusterSettings) -> str | None:
    """Ray sets `RAY_ADDRESS` for a submitted job."""
    address = settings.address or os.environ.get("RAY_ADDRESS")
    return None if address in ("", "local") else address


def is_temporary(path: Path) -> bool:
    """Whether this lies in Ray's copy of a job's working directory, which is deleted with the job."""
    return "working_dir_files" in path.resolve().parts


@contextmanager
def connect(
    settings: ClusterSettings, workers: int, warn: Callable[[str], None] = logging.warning
) -> Iterator[Cluster]:
    quiet = {"log_to_driver": False, "logging_level": logging.ERROR}
    own: dict[str, subprocess.Popen] = {}
    with ExitStack() as stack:
        # Under `uv run`, Ray 2.61 would upload the working directory, and have uv build each worker's
        # environment from it. A submitted job has uploaded its own, and may rely on that.
        if not is_submitted_job():
            stack.enter_context(patch.object(ray_constants, "RAY_ENABLE_UV_RUN_RUNTIME_ENV", False))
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
            # Ray 2.61 prints its processes' deaths to our standard output, despite `log_to_driver`.
            stack.enter_context(patch.object(ray._private.worker, "_worker_logs_enabled", False))
            stack.enter_context(_own_token(folder))
            stack.callback(ray.shutdown)
            # Otherwise Ray 2.61 silently ends a driver whose raylet dies after its parent has (nohup).
            outlive_raylet = {"RAY_RAYLET_PID": str(os.getpid())}
            with (
                patch.dict(os.environ, private_environment(folder) | outlive_raylet),
                # They take seconds to start, and Ray has no switch for them.
                patch.multiple(Node, start_api_server=_skip, start_monitor=_skip, start_log_monitor=_skip),
                _signals_held_back(),
            ):
                ray.init(
                    "local",
                    num_cpus=workers,  # only a count: workers may share cores
                    num_gpus=local_gpus(settings),
                    include_dashboard=False,
                    _temp_dir=str(folder),  # short, since it holds Unix sockets
                    **quiet,
                )
            started = ray._private.worker._global_node.all_processes
            own = {name: infos[0].process for name, infos in started.items()}
            stack.enter_context(_guardian(folder, [process.pid for process in own.values()]))
            # Ahead of the guardian. The shutdown above is for a failed start.
            stack.callback(_leave_private_ray, own)
        at_most = state.get_max_resources_from_cluster_config() or {}  # that an autoscaler may add
        has_gpus = ray.cluster_resources().get("GPU", 0) > 0 or at_most.get("GPU", 0) > 0
        on_gpus = has_gpus if settings.device == "auto" else settings.device == "cuda"
        yield Cluster(settings, workers, on_gpus, environment, own, warn)


def _skip(*_: object, **__: object) -> None:
    """Stands in for the start of a part of Ray that a private one does without."""


def private_environment(home: Path) -> dict[str, str]:
    """Ray 2.61 asks cloud metadata services who hosts it, unless its home has a cluster config."""
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    return _PRIVATE | {"HOME": str(home), "PYTHONUSERBASE": site.getuserbase()}


def local_gpus(settings: ClusterSettings) -> int:
    import torch  # which a worker's process need not wait for before it answers

    return 0 if settings.device == "cpu" else torch.cuda.device_count()


@contextmanager
def _own_token(home: Path) -> Iterator[None]:
    """Ray caches its token for the process, which may use other clusters before and after this one."""
    (file := home / ".ray" / "auth_token").parent.mkdir(0o700)
    file.touch(0o600)
    file.write_text(secrets.token_hex())
    forget = ray._raylet.AuthenticationTokenLoader.instance().reset_cache
    forget()
    try:
        yield
    finally:
        forget()


@contextmanager
def _signals_held_back() -> Iterator[None]:
    """Processes that start within this block never get these signals."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, _HELD_BACK)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _leave_private_ray(own: dict[str, subprocess.Popen]) -> None:
    """Its processes get SIGKILL at once, where Ray would first try SIGTERM and wait."""
    ray._private.worker._global_node.all_processes.clear()
    ray.shutdown()
    for process in own.values():
        process.kill()
        process.wait()


def _guardian(folder: Path, pids: list[int]) -> subprocess.Popen:
    """Leaving it as a context closes its input and waits for it."""
    script = Path(__file__).with_name("guardian.py")
    return subprocess.Popen(
        [sys.executable, "-P", script, folder, *map(str, pids)], stdin=subprocess.PIPE, start_new_session=True
    )
