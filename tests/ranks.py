"""Runs a function on several ranks. They fork from one server, so the libraries are imported once."""

import gc
import multiprocessing
import os
import queue
import sys
import tempfile
import time
import traceback
import warnings
from pathlib import Path

import cloudpickle
import torch

from tests import collectives
from workers.cluster.environment import FIXED
from workers.cluster.process import share_cores
from workers.settings import ParallelSettings

_context = multiprocessing.get_context("forkserver")
PRELOADED = ["rlhf", "workers.training.rank", "models.llama.model", "tests.oracle"]
_context.set_forkserver_preload([*PRELOADED, "transformers.models.qwen3_5.modeling_qwen3_5"])


def on_ranks(size, layout, function, *arguments, device="cpu", check_devices=False):
    """Each rank's result of `function(*arguments)`, under Megatron's groups for the layout.

    It fails if the ranks' collectives are not such as NCCL would take. `check_devices` also follows where
    each tensor would be on a GPU machine, which is slow.
    """
    context = _context if device == "cpu" else multiprocessing.get_context("spawn")  # CUDA cannot fork
    answers = context.Queue()
    cloudpickle.register_pickle_by_value(sys.modules[function.__module__])
    job = cloudpickle.dumps((ParallelSettings(**layout), function, arguments, check_devices))
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "collectives").mkdir()
        processes = [
            context.Process(target=_rank, args=(folder, rank, size, device, job, answers), daemon=True)
            for rank in range(size)
        ]
        try:
            for process in processes:
                process.start()
            results, deadline = {}, time.monotonic() + 300
            while len(results) < size:
                try:
                    rank, failure, result = answers.get(timeout=0.5)
                except queue.Empty:
                    assert not any(process.exitcode for process in processes), "a rank crashed"
                    assert time.monotonic() < deadline, "the ranks hang"
                    continue
                assert failure is None, f"rank {rank} failed:\n{failure}"
                results[rank] = cloudpickle.loads(result)
            if size > 1 and device == "cpu":
                collectives.check(Path(folder, "collectives"))
            return [results[rank] for rank in range(size)]
        finally:
            for process in processes:
                if process.pid:
                    process.kill()
                    process.join()


def _rank(folder, rank, size, device, job, answers):
    os.environ.update(
        CUDA_VISIBLE_DEVICES="-1" if device == "cpu" else str(rank),
        GLOO_SOCKET_IFNAME="lo",
        NCCL_SOCKET_IFNAME="lo",
        VLLM_HOST_IP="127.0.0.1",
        **FIXED,
        RANK=str(rank),
        LOCAL_RANK="0",
        WORLD_SIZE=str(size),
    )
    gc.freeze()  # a collection would copy every page that the server shares
    warnings.simplefilter("ignore")
    share_cores(max(size, os.cpu_count()))
    try:
        from workers.training.communicators import connect_groups
        from workers.training.rank import join_groups

        layout, function, arguments, check_devices = cloudpickle.loads(job)
        if size > 1 and device == "cpu":
            collectives.Recorder(Path(folder, "collectives", str(rank)), check_devices)
        join_groups(torch.distributed.FileStore(f"{folder}/store", size), rank, size, layout, timeout_s=60)
        connect_groups(with_experts=True)
        result = cloudpickle.dumps(function(*arguments))
        torch.distributed.barrier()
        answers.put((rank, None, result))
    except BaseException:
        answers.put((rank, traceback.format_exc(), None))
    time.sleep(600)  # an early exit would show on the other ranks as their own failure
