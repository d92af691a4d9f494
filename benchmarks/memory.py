"""Memory as seen from outside, so that every system is measured alike."""

import subprocess
from contextlib import suppress

import psutil
import torch


def family(pid: int) -> list[psutil.Process]:
    with suppress(psutil.Error):
        return [psutil.Process(pid), *psutil.Process(pid).children(recursive=True)]
    return []


def host_bytes(processes: list[psutil.Process]) -> int:
    """Resident memory without mapped files and shared memory, which several processes would each count."""
    total = 0
    for process in processes:
        with suppress(psutil.Error):
            memory = process.memory_info()
            total += memory.rss - memory.shared
    return total


def used_bytes(pid: int) -> int:
    """Of the fullest GPU, or without one of this process and all that it started."""
    if not torch.cuda.is_available():
        return host_bytes(family(pid))
    query = ["nvidia-smi", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]
    return max(map(int, subprocess.check_output(query, timeout=30).split())) * 2**20
