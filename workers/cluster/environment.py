"""The environment variables of a worker's process."""

import os

import psutil

from models.files.storage import private_cache

FIXED = {
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_ALLREDUCE_USE_SYMM_MEM": "0",  # it needs to see its peers' GPUs
    "VLLM_NO_USAGE_STATS": "1",
    # A quantisation library that vLLM imports would start compilers in the background, which outlive the run.
    "HUMMING_DISABLE_PARALLEL_BUILD": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
}
_FORWARDED = (
    *("NCCL_", "TORCH_NCCL_", "GLOO_", "HF_TOKEN", "HF_ENDPOINT", "HF_HUB_OFFLINE"),
    *("AWS_", "FSSPEC_", "GOOGLE_APPLICATION_CREDENTIALS", "STORAGE_EMULATOR_HOST", "AZURE_STORAGE_"),
)


def is_submitted_job() -> bool:
    return "RAY_JOB_CONFIG_JSON_ENV_VAR" in os.environ


def forwarded() -> dict[str, str]:
    """The controller's settings of the network, the hub and storage, for workers on an existing cluster.

    A submitted job forwards none: its environment is the head node's, and Ray passes its `env_vars` on.
    """
    if is_submitted_job():
        return {}
    return {name: value for name, value in os.environ.items() if name.startswith(_FORWARDED)}


def use_interface_of(address: str) -> None:
    """Have Gloo use the network that Ray does, unless the user names one.

    Left to itself Gloo listens where the host's name resolves to, which on Debian and Ubuntu is loopback.
    """
    for interface, addresses in psutil.net_if_addrs().items():
        if any(each.address == address for each in addresses):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)


def use_local_caches() -> None:
    """Keep compiled kernels on this node's disk, unless the user names a place.

    By default they go into the home folder, where ranks on several nodes trip over each other on NFS.
    """
    root = private_cache()
    if "XDG_CACHE_HOME" not in os.environ:
        os.environ.setdefault("VLLM_CACHE_ROOT", str(root / "vllm"))
    if "TRITON_HOME" not in os.environ:
        os.environ.setdefault("TRITON_CACHE_DIR", str(root / "triton"))
