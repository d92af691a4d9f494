"""What a GPU machine needs besides the wheels, checked before any model is loaded."""

import os
import shutil
import socket
import subprocess
import sysconfig
from pathlib import Path

import torch

from models.errors import UserError

OLDEST_DRIVER = 580  # for CUDA 13, which the pinned wheels are built on


def require_usable_gpu() -> None:
    if problems := gpu_problems():
        lines = [f"the node {socket.gethostname()} cannot train on its GPU:", *problems]
        raise UserError("\n  ".join(lines) + "\nTo train on CPUs, set cluster.device=cpu.")


def gpu_problems() -> list[str]:
    """What is missing here, each with its cure.

    Ray and `torch.cuda.device_count` ask NVML, which also counts GPUs that CUDA cannot use.
    """
    if not torch.cuda.is_available():
        return [
            f"torch {torch.__version__} cannot use CUDA. It needs NVIDIA's driver {OLDEST_DRIVER} or later, "
            f"and this machine has {driver_version() or 'none'}"
        ]
    problems = []
    if not c_compiler():
        problems.append("Triton needs a C compiler: install gcc, or name one in CC")
    if not (header := python_header()).exists():
        problems.append(f"Triton needs {header}: install Python's headers, such as python3.12-dev")
    return problems


def require_flashinfer_tools() -> None:
    """For an engine whose attention is FlashInfer's, which compiles its kernels at their first use."""
    tools = {
        "nvcc": nvcc(),
        "ninja": shutil.which("ninja"),
        "c++": shutil.which(os.environ.get("CXX", "c++")),
    }
    if missing := [name for name, found in tools.items() if not found]:
        raise UserError(
            f"the node {socket.gethostname()} lacks {' and '.join(missing)}, with which vLLM compiles "
            "FlashInfer's attention. It uses that on a B200, and for rollout.fp8 on an A100. Put them on "
            "PATH, or set CUDA_HOME for nvcc."
        )


def driver_version() -> str | None:
    query = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
    try:
        return subprocess.run(query, capture_output=True, text=True, timeout=30, check=True).stdout.split()[0]
    except (OSError, subprocess.SubprocessError, IndexError):
        return None


def c_compiler() -> str | None:
    """The one that Triton would call."""
    named = os.environ.get("CC")
    return shutil.which(named) if named else shutil.which("gcc") or shutil.which("clang")


def python_header() -> Path:
    scheme = sysconfig.get_default_scheme().replace("posix_local", "posix_prefix")  # as Triton does on Debian
    return Path(sysconfig.get_paths(scheme)["include"], "Python.h")


def nvcc() -> str | None:
    """The one that FlashInfer would call. It does not look for pip's."""
    home = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH")
    if home:
        return shutil.which(f"{home}/bin/nvcc")
    return shutil.which("nvcc") or shutil.which("/usr/local/cuda/bin/nvcc")
