"""vLLM 0.26's GPU worker, mended where it fails an engine that sleeps, starts empty and sees one GPU."""

from typing import Any

import torch
from torch import Tensor

from workers.machine import require_flashinfer_tools
from workers.rollout.sampler import draw_by_position
from workers.vllm_internals import Worker, current_platform, custom_all_reduce, flashinfer, kernel_warmup


class GpuWorker(Worker):
    def init_device(self) -> None:
        # vLLM asks CUDA about the peers, which Ray hides. Their memory opens all the same, as NCCL relies on.
        custom_all_reduce._can_p2p = lambda *_: _all_gpus_are_linked()
        # FlashInfer would otherwise download kernels from NVIDIA, and vLLM would ask whether it can.
        flashinfer.has_nvidia_artifactory = flashinfer.has_flashinfer_cubin
        # On Hopper and later, every start would compile 17 kernels for the routers of two MoE families.
        kernel_warmup._warmup_ll_bf16_router_gemm = lambda: None
        super().init_device()

    def load_model(self, **options: Any) -> None:
        super().load_model(**options)
        layers = self.compilation_config.static_forward_context.values()
        backends = {
            each.get_attn_backend().get_name() for each in layers if hasattr(each, "get_attn_backend")
        }
        if any(name.startswith("FLASHINFER") for name in backends):
            require_flashinfer_tools()

    def initialize_from_config(self, kv_cache_config: Any) -> None:
        """Each sequence needs a block for its recurrent state, and vLLM refuses a limit above the blocks."""
        if kv_cache_config.has_mamba_layers:
            limit = min(self.scheduler_config.max_num_seqs, kv_cache_config.num_blocks)
            self.scheduler_config.max_num_seqs = self.model_runner.max_num_reqs = limit
        super().initialize_from_config(kv_cache_config)
        # A recurrent layer's cache is a list, and to wake an FP8 cache vLLM takes each for a tensor.
        caches = self.model_runner.kv_caches
        caches[:] = [each for cache in caches for each in (cache if isinstance(cache, list) else [cache])]
        self._constants = [(each, each.cpu()) for each in _builders_vectors(self.model_runner)]

    def wake_up(self, tags: list[str] | None = None) -> None:
        super().wake_up(tags)
        for tensor, kept in self._constants if tags is None or "kv_cache" in tags else ():
            tensor.data.copy_(kept)

    def compile_or_warm_up_model(self) -> Any:
        times = super().compile_or_warm_up_model()
        if not self.use_v2_model_runner:  # only now, since the warm-up samples for requests that do not exist
            draw_by_position(self.model_runner)
        return times


def _builders_vectors(runner: Any) -> list[Tensor]:
    """Sparse attention has constants among its metadata, in the memory that sleeps with the KV cache."""
    groups = [group for own in runner.attn_groups for group in own]
    groups += getattr(getattr(runner, "drafter", None), "draft_attn_groups", [])
    values = [
        each for group in groups for builder in group.metadata_builders for each in vars(builder).values()
    ]
    return [
        x for x in values if isinstance(x, Tensor) and x.is_cuda and x.ndim == 1 and x.dtype == torch.int32
    ]


def _all_gpus_are_linked() -> bool:
    """By NVLink. NVML tells it of the whole node, so an engine's ranks agree."""
    return current_platform.is_fully_connected(list(current_platform.get_all_gpu_pci_bus_ids()))
