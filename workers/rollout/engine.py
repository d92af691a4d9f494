"""A vLLM engine inside the worker's process. It has weights only while it is awake."""

import hashlib
import time
import uuid
from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from dataclasses import fields
from difflib import get_close_matches
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedConfig
from vllm import LLM, EngineArgs, envs

from models.errors import UserError
from models.families import experts_of
from models.files.adapters import SOFT_PROMPT
from models.sizes import sizes_of
from workers.rollout.architectures import engine_config, engine_names, register_model_class
from workers.rollout.core import (
    Core,
    derive_weights,
    draft_tensors,
    loose_tensors,
    quantising,
    skip_router_warm_up,
)
from workers.rollout.speculation import speculative_config
from workers.settings import ENGINE_LIMITS, FP8_NEEDS_BFLOAT16, RolloutSettings
from workers.spec import Completions, Request

_CPU_SEQUENCES = 64
_CPU_CACHE_BYTES = 2**31


class Engine:
    def __init__(
        self,
        config: PreTrainedConfig,
        settings: RolloutSettings,
        dtype: torch.dtype,
        context: int,
        prefix: int = 0,
        tokenizer: Callable[[], Any] = lambda: None,
    ) -> None:
        """`prefix` is the length of a soft prompt, which comes on top of the `context`.

        `tokenizer` is called once a request has stop strings.
        """
        known = [field.name for field in fields(EngineArgs)]
        for name in settings.engine.keys() - known:
            hint = "".join(f" Did you mean {near}?" for near in get_close_matches(name, known, 1, 0.75))
            raise UserError(f"rollout.engine.{name} is no argument of vLLM's.{hint}")
        context += prefix
        if settings.speculate:
            # vLLM 0.26 drops a whole batch's drafts once a request nears the end, which changes samples.
            context = max(context, min(context + settings.draft_tokens + 1, config.max_position_embeddings))
        self.dtype, self._is_quantised = dtype, settings.fp8
        self._prefix: Tensor | None = None
        on_gpu = torch.cuda.is_available()
        defaults = _gpu_defaults(config, settings) if on_gpu else _cpu_defaults(config, dtype, context)
        if prefix:
            defaults["enable_prompt_embeds"] = True
            if "enable_prompt_embeds" in settings.engine:
                raise UserError(
                    "rollout.engine.enable_prompt_embeds is set by model.soft_prompt; leave it out"
                )
        if settings.fp8 and dtype == torch.float32:
            raise UserError(FP8_NEEDS_BFLOAT16)
        if settings.fp8:
            defaults |= {"quantization": "fp8", "kv_cache_dtype": "fp8"}
        if speculation := speculative_config(settings, config.hidden_size):
            defaults["speculative_config"] = speculation | {"disable_padded_drafter_batch": not on_gpu}
        register_model_class(config)
        self._names = engine_names(config)
        if on_gpu:
            skip_router_warm_up()
        self.llm = LLM(
            _config_folder(config),
            dtype=dtype,
            tensor_parallel_size=settings.tp,
            max_model_len=context,
            distributed_executor_backend="external_launcher",
            load_format="dummy",
            skip_tokenizer_init=True,
            generation_config="vllm",
            logprobs_mode="processed_logprobs",  # after the temperature
            enable_sleep_mode=on_gpu,
            enable_return_routed_experts=settings.replay_routes,
            **merged_arguments(defaults, settings.engine),
        )
        self._core = Core(self.llm, cache(tokenizer))
        (self._model,) = self.llm.apply_model(lambda model: model)
        never_synced = [*loose_tensors(self._model), *draft_tensors(self.llm, self._model)]
        self._kept = [(tensor, tensor.to("cpu", copy=True)) for tensor in never_synced]
        self.version: int | None = None  # of its weights; asleep it has none
        self.llm.sleep(level=2)

    def sleep(self) -> None:
        """Give up the weights and the KV cache."""
        if self.version is not None:
            self.llm.sleep(level=2)
            self._core.forget()
            self.version = None

    def load(self, buckets: Iterable[dict[str, Tensor]]) -> None:
        """Take whole tensors under Hugging Face names; vLLM's loaders keep this rank's slices."""
        self.llm.wake_up(tags=["weights"])
        for tensor, kept in self._kept:
            tensor.data.copy_(kept)
        loaded: set[str] = set()
        with quantising(self.llm, self._model) if self._is_quantised else nullcontext():
            for bucket in buckets:
                if SOFT_PROMPT in bucket:
                    self._prefix = bucket.pop(SOFT_PROMPT).to("cpu", copy=True)
                # To quantise, vLLM holds on to a tensor until its layer is whole, and a bucket is reused.
                tensors = (
                    (self._names.get(name, name), each.clone() if self._is_quantised else each)
                    for name, each in bucket.items()
                )
                loaded |= self._model.load_weights(tensors)
        loaded |= derive_weights(self._model, self.dtype)
        if missing := _not_loaded(self._model, loaded):
            raise RuntimeError(f"the trainer gave the engine no weights for {missing}")

    def wake(self, version: int) -> None:
        """After `load`: take the KV cache back, empty."""
        self.llm.wake_up(tags=["kv_cache"])
        if not self.llm.reset_prefix_cache():
            raise RuntimeError("vLLM did not reset its prefix cache, which holds keys of the old weights")
        self.version = version

    def advance(self, requests: Sequence[Request], steps: int) -> Completions:
        """Admit these requests, and make up to so many steps. Returns the responses that ended."""
        if self.version is None:
            raise RuntimeError("the engine is asleep, and has no weights to sample from")
        started, steps_before = time.perf_counter(), self._core.steps
        for request in requests:
            self._core.add(request, self._prefix)
        ended = self._core.advance(steps)
        return Completions(
            ended, self.version, self._core.steps - steps_before, time.perf_counter() - started
        )


def _not_loaded(model: torch.nn.Module, loaded: set[str]) -> list[str]:
    """vLLM 0.26 reports a parameter under any of its names, and experts without their inner module."""
    named = {
        name.replace(".routed_experts", ""): x for name, x in model.named_parameters(remove_duplicate=False)
    }
    loaded = {name.replace(".routed_experts", "") for name in loaded}
    loaded |= {f"{name}_scale" for name in loaded}  # quantising a weight makes its scale
    filled = {id(named[name]) for name in loaded & named.keys()}
    return sorted(name for name, parameter in named.items() if id(parameter) not in filled)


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
    text = engine_config(config).to_json_string()
    folder = Path(envs.VLLM_CACHE_ROOT, "rlhf", hashlib.sha256(text.encode()).hexdigest()[:32])
    folder.mkdir(parents=True, exist_ok=True)
    (own := folder / uuid.uuid4().hex).write_text(text)
    own.replace(folder / "config.json")  # other ranks may be reading it
    return str(folder)


def _gpu_defaults(config: PreTrainedConfig, settings: RolloutSettings) -> dict[str, Any]:
    defaults: dict[str, Any] = {"gpu_memory_utilization": 0.4, **ENGINE_LIMITS}
    if settings.tp > 1:  # Ray shows each worker only its own GPU, and these need to see their peers'
        defaults["disable_custom_all_reduce"] = True
        defaults["compilation_config"] = {"pass_config": {"fuse_allreduce_rms": False}}
    if experts_of(config):  # the other kernels rearrange the weights, and some of them hide the routes
        defaults["moe_backend"] = "triton"
    if settings.temperature != 1:  # vLLM 0.26 would round the divided logits to bfloat16 again
        defaults["hf_overrides"] = {"head_dtype": "float32"}
    return defaults


def _cpu_defaults(config: PreTrainedConfig, dtype: torch.dtype, context: int) -> dict[str, Any]:
    sizes = sizes_of(config)
    token_bytes = 2 * config.num_hidden_layers * sizes.kv_heads * sizes.head_dim * dtype.itemsize
    # Blocks are rounded up, and one is reserved. The first size leaves room for large ones.
    one_sequence, all_sequences = token_bytes * (context + 64), token_bytes * (context + 4) * _CPU_SEQUENCES
    return {
        "enforce_eager": True,
        "max_num_seqs": _CPU_SEQUENCES,
        "kv_cache_memory_bytes": max(one_sequence, min(all_sequences, _CPU_CACHE_BYTES)),
        # vLLM 0.26 crashes on a CPU when a seeded request's prefill is chunked.
        "enable_chunked_prefill": False,
        "max_num_batched_tokens": max(context, 2048),
    }
