"""All that lets Megatron and vLLM run without CUDA, and all patching of them."""

import os
from importlib.util import find_spec


def vllm_platform() -> str | None:
    """vLLM's plugin entry point: our platform for the CUDA wheel where no GPU is visible, else nothing."""
    import torch

    # To vLLM an empty list means that Ray will assign a GPU later.
    gpu_expected = os.environ.get("CUDA_VISIBLE_DEVICES") == ""
    if gpu_expected or not torch.version.cuda or torch.cuda.device_count() or find_spec("vllm._C_AVX2"):
        return None
    return "workers.cpu.platform.TorchCpuPlatform"
