"""The platform under which vLLM 0.26's official wheel runs on a CPU."""

import os
from typing import Any

import torch

from workers.cpu import kernels
from workers.vllm_internals import CpuPlatform


class TorchCpuPlatform(CpuPlatform):
    @classmethod
    def pre_register_and_update(cls, parser: Any = None) -> None:
        os.environ["VLLM_MLA_DISABLE"] = "1"  # latent attention then runs as plain attention

    @classmethod
    def import_kernels(cls) -> None:
        kernels.install()

    @classmethod
    def check_and_update_config(cls, vllm_config: Any) -> None:
        from workers.vllm_internals import MultipleOf, cpu_attn  # both ask for the platform on import

        kernels.install()
        cpu_attn._get_attn_isa = lambda *_, **__: "vec"  # our kernels take FP8 on any CPU, and any head size
        torch.compiler.set_stance("force_eager")  # or the sampler compiles for minutes
        if vllm_config.parallel_config.worker_cls == "auto":
            vllm_config.parallel_config.worker_cls = "workers.cpu.engine_worker.SleepingWorker"
        super().check_and_update_config(vllm_config)
        vllm_config.compilation_config.custom_ops = ["none"]  # norms, RoPE and activations in plain torch
        if not vllm_config.cache_config.user_specified_block_size:
            # A prompt's samples share only its whole blocks. Our kernels take blocks of any size.
            is_hybrid = vllm_config.model_config and vllm_config.model_config.is_hybrid
            vllm_config.cache_config.block_size = 32 if is_hybrid else 2
            cpu_attn.CPUAttentionBackend.get_supported_kernel_block_sizes = staticmethod(
                lambda: [MultipleOf(1)]
            )
