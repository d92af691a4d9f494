"""vLLM's arguments: those that the trainer relies on, defaults for the device, and the user's on top."""

import hashlib
import socket
import uuid
from dataclasses import fields
from difflib import get_close_matches
from importlib.util import find_spec
from math import inf
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedConfig
from vllm import EngineArgs, envs

from models.errors import UserError
from models.families import blueprint_of, experts_of
from models.families.engines import require_exact_drafts
from models.sizes import context_of, is_mixture, sizes_by_layer
from models.vision import Vision
from workers.machine import nvcc
from workers.rollout.architectures import engine_config, engine_overrides, head_config
from workers.rollout.loader import LOAD_FORMAT
from workers.rollout.speculation import speculative_config
from workers.settings import ENGINE_LIMITS, FP8_NEEDS_BFLOAT16, RolloutSettings

_CPU_SEQUENCES = 64
_CPU_CACHE_BYTES = 2**31
_ADA, _HOPPER, _BLACKWELL = (8, 9), 9, 10  # compute capabilities
_WIDEST_HEAD = 256  # that every attention kernel takes


def engine_arguments(
    config: PreTrainedConfig,
    settings: RolloutSettings,
    dtype: torch.dtype,
    context: int,
    prefix: int,
    folder: Path | None = None,
    vision: Vision | None = None,
) -> dict[str, Any]:
    """`prefix` is the length of a soft prompt, which comes on top of the `context`."""
    _require_usable(config, settings, dtype, prefix)
    context += prefix
    if settings.speculate:
        # vLLM 0.26 drops a whole batch's drafts once a request nears the end, which changes samples.
        context = max(context, min(context + settings.draft_tokens + 1, context_of(config)))
    on_gpu = torch.cuda.is_available()
    defaults = _gpu_defaults(config, settings) if on_gpu else _cpu_defaults(config, dtype, context)
    if prefix:
        defaults["enable_prompt_embeds"] = True
    if vision:
        defaults |= _image_arguments(config, vision, settings, on_gpu)
    if settings.fp8:
        defaults |= {"quantization": "fp8", "kv_cache_dtype": "fp8"}
    if speculation := speculative_config(settings, config, folder):
        if speculation["method"] == "mtp":
            speculation["model"] = _config_folder(head_config(config))
            defaults["model_loader_extra_config"] = {"folder": str(folder)}
        defaults["speculative_config"] = speculation | {"disable_padded_drafter_batch": not on_gpu}
    elif (family := blueprint_of(config)) and family.recurrence:
        # vLLM leaves it off for these. It keeps their state where a block ends, which drafts would overshoot.
        defaults |= {"enable_prefix_caching": True, "enable_chunked_prefill": True}
        defaults["mamba_cache_mode"] = "align"  # Mamba's default keeps a state for every block
    return merged_arguments(defaults, settings.engine) | {
        "model": _config_folder(engine_config(config, vision)),
        "dtype": dtype,
        "hf_overrides": {"head_dtype": "float32"} | engine_overrides(config),  # as the trainer's head
        "tensor_parallel_size": settings.tp,
        "max_model_len": context,
        "distributed_executor_backend": "external_launcher",
        "load_format": LOAD_FORMAT,
        "skip_tokenizer_init": True,
        "generation_config": "vllm",
        "logprobs_mode": "processed_logprobs",  # after the temperature
        "max_logprobs": -1,  # any number
        "enable_sleep_mode": on_gpu,
        "enable_return_routed_experts": settings.replay_routes,
    }


def _require_usable(
    config: PreTrainedConfig, settings: RolloutSettings, dtype: torch.dtype, prefix: int
) -> None:
    known = [field.name for field in fields(EngineArgs)]
    for name in settings.engine.keys() - known:
        hint = "".join(f" Did you mean {near}?" for near in get_close_matches(name, known, 1, 0.75))
        raise UserError(f"rollout.engine.{name} is no argument of vLLM's.{hint}")
    if prefix and "enable_prompt_embeds" in settings.engine:
        raise UserError("rollout.engine.enable_prompt_embeds is set by model.soft_prompt; leave it out")
    if settings.fp8 and dtype == torch.float32:
        raise UserError(FP8_NEEDS_BFLOAT16)
    require_exact_drafts(config, settings.speculate)
    if hasattr(config, "index_topk") and torch.cuda.is_available():
        _require_sparse_kernels(dtype)


def _require_sparse_kernels(dtype: torch.dtype) -> None:
    if torch.cuda.get_device_capability()[0] not in (_HOPPER, _BLACKWELL):
        raise UserError("model.path: vLLM's sparse attention needs a GPU such as the H100, H200 or B200")
    if dtype == torch.float32:
        raise UserError("model.dtype must be bfloat16 for vLLM's sparse attention on a GPU")
    if not nvcc():
        raise UserError(
            f"the node {socket.gethostname()} lacks nvcc, with which vLLM compiles the indexer of sparse "
            "attention. Put it on PATH, or set CUDA_HOME."
        )


def _image_arguments(
    config: PreTrainedConfig, vision: Vision, settings: RolloutSettings, on_gpu: bool
) -> dict[str, Any]:
    """vLLM is given features, so it has no pixels to cache and no tower to measure."""
    for name in (
        name for name in settings.engine if "mm" in name.split("_") or name == "language_model_only"
    ):
        raise UserError(
            f"rollout.engine.{name} is for vLLM's own towers, which are not used; see model.image_processor"
        )
    processor, family = vision.processor, blueprint_of(config)
    assert family
    if family.mrope and (kind := config.rope_parameters["rope_type"]) not in ("default", "yarn"):
        raise UserError(
            f"model.config.rope_parameters: vLLM has no M-RoPE, which images need, of type {kind}"
        )
    if on_gpu and processor.family.bidirectional and processor.tile_tokens > (family.window or inf):
        raise UserError(
            f"model.config.sliding_window must hold an image's {processor.tile_tokens} tokens, "
            "or vLLM would not let them see each other"
        )
    return {"mm_processor_cache_gb": 0, "skip_mm_profiling": True}


def merged_arguments(ours: dict[str, Any], users: dict[str, Any], key: str = "rollout.engine") -> dict:
    """The user's arguments on top of ours, also within nested ones such as `compilation_config`."""
    merged = ours | users
    for name in ours.keys() & users.keys():
        if not isinstance(ours[name], dict):
            continue
        if not isinstance(users[name], dict):
            raise UserError(f"{key}.{name} must be a mapping here; set its keys as {key}.{name}.NAME=VALUE")
        merged[name] = merged_arguments(ours[name], users[name], f"{key}.{name}")
    return merged


def _config_folder(config: PreTrainedConfig) -> str:
    """The config, and nothing else, under a stable path: vLLM caches kernels by it."""
    text = config.to_json_string()
    folder = Path(envs.VLLM_CACHE_ROOT, "rlhf", hashlib.sha256(text.encode()).hexdigest()[:32])
    folder.mkdir(parents=True, exist_ok=True)
    (own := folder / uuid.uuid4().hex).write_text(text)
    own.replace(folder / "config.json")  # other ranks may be reading it
    return str(folder)


def _gpu_defaults(config: PreTrainedConfig, settings: RolloutSettings) -> dict[str, Any]:
    if settings.fp8 and is_mixture(config) and torch.cuda.get_device_capability() < _ADA:
        raise UserError(
            "rollout.fp8 needs a GPU with FP8 arithmetic for a mixture of experts; an A100 has none"
        )
    if settings.fp8 and (experts := experts_of(config)) and len(experts.projections) == 2:
        raise UserError("rollout.fp8: vLLM 0.26 cannot quantise experts without a gate, so leave it out")
    defaults: dict[str, Any] = {"gpu_memory_utilization": 0.4, **ENGINE_LIMITS}
    defaults["worker_cls"] = "workers.rollout.gpu_worker.GpuWorker"
    if settings.tp > 1:  # this kernel needs to see its peers' GPUs, and Ray shows each worker only its own
        defaults["compilation_config"] = {"pass_config": {"fuse_allreduce_rms": False}}
    if is_mixture(config):  # the other kernels rearrange the weights, and some of them hide the routes
        defaults["moe_backend"] = "triton"
    attention = _attention_config(config, settings)
    if "attention_backend" in settings.engine:  # vLLM refuses to be told twice
        attention.pop("backend", None)
    return defaults | {"attention_config": attention}


def _attention_config(config: PreTrainedConfig, settings: RolloutSettings) -> dict[str, Any]:
    """Where vLLM would choose kernels of FlashInfer's that the wheels lack, and there are others."""
    is_latent, capability = hasattr(config, "kv_lora_rank"), torch.cuda.get_device_capability()
    is_wide = not is_latent and max(sizes.head_dim for sizes in sizes_by_layer(config)) > _WIDEST_HEAD
    if is_wide and (settings.fp8 or capability[0] == _BLACKWELL):
        return {"backend": "TRITON_ATTN"}
    if capability[0] == _BLACKWELL and not find_spec("flashinfer_cubin"):  # only those take queries in FP8
        backend = "FLASHMLA_SPARSE" if hasattr(config, "index_topk") else "CUTLASS_MLA"
        return {"backend": backend} if is_latent else {"disable_flashinfer_q_quantization": True}
    return {"backend": "TRITON_ATTN"} if capability == _ADA and settings.fp8 and not is_latent else {}


def _cpu_defaults(config: PreTrainedConfig, dtype: torch.dtype, context: int) -> dict[str, Any]:
    widest = max(sizes.kv_heads * sizes.head_dim for sizes in sizes_by_layer(config))
    token_bytes = 2 * config.num_hidden_layers * widest * dtype.itemsize
    # Blocks are rounded up, and one is reserved. The first size leaves room for large ones.
    one_sequence, all_sequences = token_bytes * (context + 64), token_bytes * (context + 4) * _CPU_SEQUENCES
    return {
        "enforce_eager": True,
        "max_num_seqs": _CPU_SEQUENCES,
        "kv_cache_memory_bytes": max(one_sequence, min(all_sequences, _CPU_CACHE_BYTES)),
        "enable_chunked_prefill": False,
        "max_num_batched_tokens": max(context, 2048),
    }
