"""Runs a function on several ranks."""

import os
import subprocess
import sys
import tempfile
import time
import traceback
import warnings
from multiprocessing.connection import Connection, Pipe, wait
from pathlib import Path

import cloudpickle
import torch

from tests import collectives, forks
from workers.cluster.environment import FIXED
from workers.cluster.process import share_cores
from workers.settings import ParallelSettings

_LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "VLLM_HOST_IP": "127.0.0.1"}


def on_ranks(size, layout, function, *arguments, device="cpu", check_devices=False):
    """Each rank's result of `function(*arguments)`, under Megatron's groups for the layout.

    It fails if the ranks' collectives are not such as NCCL would take. `check_devices` also follows where
    each tensor would be on a GPU machine, which is slow.
    """
    cloudpickle.register_pickle_by_value(sys.modules[function.__module__])
    job = cloudpickle.dumps((ParallelSettings(**layout), function, arguments, check_devices))
    is_recorded, ranks = size > 1 and device == "cpu", {}
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "job").write_bytes(job)
        if is_recorded:
            Path(folder, "collectives").mkdir()
        try:
            ranks.update(_start(folder, rank, size, device) for rank in range(size))
            results = _results(list(ranks))
            if is_recorded:
                collectives.check(Path(folder, "collectives"))
            return results
        finally:
            for connection, process in ranks.items():
                process.kill()
                process.wait()
                connection.close()


def _start(folder, rank, size, device):
    """A connection to the rank, which is its standard input, and its process."""
    if device == "cpu":
        python, environment = forks.server().python, forks.server().environment
    else:  # CUDA cannot fork
        python, environment = [sys.executable], os.environ | {"CUDA_VISIBLE_DEVICES": str(rank)}
    own = {"RANK": str(rank), "LOCAL_RANK": "0", "WORLD_SIZE": str(size)}
    ours, theirs = Pipe()
    with theirs:
        return ours, subprocess.Popen(
            [*python, "-c", f"import tests.ranks; tests.ranks._rank({folder!r}, {rank}, {size})"],
            env=environment | FIXED | _LOOPBACK | own,
            cwd=forks.ROOT,
            stdin=theirs,
        )


def _results(connections):
    results, deadline = {}, time.monotonic() + 300
    while waiting := [each for each in connections if each not in results]:
        ready = wait(waiting, deadline - time.monotonic())
        assert ready, "the ranks hang"
        rank = connections.index(ready[0])
        try:
            failure, results[ready[0]] = ready[0].recv()
        except EOFError:
            failure = "it crashed"
        assert failure is None, f"rank {rank} failed:\n{failure}"
    return [results[each] for each in connections]


def _rank(folder, rank, size):
    warnings.simplefilter("ignore")
    share_cores(max(size, os.cpu_count()))
    try:
        from workers.training.communicators import connect_groups
        from workers.training.process_groups import join_groups

        layout, function, arguments, check_devices = cloudpickle.loads(Path(folder, "job").read_bytes())
        if Path(folder, "collectives").exists():
            collectives.Recorder(Path(folder, "collectives", str(rank)), check_devices)
        join_groups(torch.distributed.FileStore(f"{folder}/store", size), rank, size, layout, timeout_s=60)
        connect_groups(with_experts=True)
        answer = cloudpickle.dumps((None, function(*arguments)))
        torch.distributed.barrier()
    except BaseException:
        answer = cloudpickle.dumps((traceback.format_exc(), None))
    Connection(os.dup(0)).send_bytes(answer)
    time.sleep(600)  # an early exit would show on the other ranks as their own failure
