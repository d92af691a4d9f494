"""A vLLM engine inside the worker's process. It has weights only while it is awake."""

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import nullcontext
from functools import cache
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedConfig
from vllm import LLM

from models.families.stored import stored_form
from models.files.adapters import SOFT_PROMPT
from models.files.tower import is_tower
from models.parallel.regions import Bucket, Part, Regions
from workers.completion import Completions
from workers.rollout.architectures import register_model_class, unread_weights
from workers.rollout.arguments import engine_arguments
from workers.rollout.core import Core, derive_weights, draft_tensors, loose_tensors, quantising
from workers.rollout.reads import Reads
from workers.rollout.tower import EngineTower
from workers.settings import RolloutSettings
from workers.spec import Request


class Engine:
    def __init__(
        self,
        config: PreTrainedConfig,
        settings: RolloutSettings,
        dtype: torch.dtype,
        context: int,
        prefix: int = 0,
        tokenizer: Callable[[], Any] = lambda: None,
        folder: Path | None = None,
        tower: EngineTower | None = None,
    ) -> None:
        """`prefix` is the length of a soft prompt, which comes on top of the `context`.

        `tokenizer` is called once a request has stop strings. `folder` has the files of a prediction head.
        With a `tower`, requests may have images.
        """
        self._tower, vision = tower, tower.vision if tower else None
        arguments = engine_arguments(config, settings, dtype, context, prefix, folder, vision)
        self.dtype, self._is_quantised = dtype, settings.fp8
        self._prefix: Tensor | None = None
        register_model_class(config, vision)
        self._as_stored, self._unread = stored_form(config), unread_weights(config, dtype)
        self.llm = LLM(**arguments)
        self._core = Core(self.llm, cache(tokenizer), tower)
        (self._model,) = self.llm.apply_model(lambda model: model)
        never_synced = [*loose_tensors(self._model), *draft_tensors(self.llm, self._model)]
        self._kept = [(tensor, tensor.to("cpu", copy=True)) for tensor in never_synced]
        self.version: int | None = None  # of its weights; asleep it has none
        # What this rank keeps of each tensor. Under tensor parallelism, the first load shows it.
        self.regions: Regions | None = None if settings.tp > 1 else {}
        self.llm.sleep(level=2)

    def sleep(self) -> None:
        """Give up the weights, the KV cache and vLLM's cache of images' features."""
        if self.version is not None:
            self.llm.sleep(level=2)
            self._core.forget()
            if self._tower:
                self._tower.sleep()
            self.version = None

    def load(self, buckets: Iterable[Bucket]) -> None:
        """Take tensors under Hugging Face names, either whole or as far as `regions` has them."""
        self.llm.wake_up(tags=["weights"])
        for tensor, kept in self._kept:
            tensor.data.copy_(kept)
        loaded: set[str] = set()
        reads = Reads() if self.regions is None else None
        with quantising(self.llm, self._model) if self._is_quantised else nullcontext():
            for bucket in chain([self._unread] if self._unread else [], buckets):
                with reads or nullcontext():
                    loaded |= self._model.load_weights(self._as_stored(self._for_loaders(bucket, reads)))
        loaded |= derive_weights(self._model, self.dtype)
        if missing := _not_loaded(self._model, loaded) + (self._tower.not_loaded() if self._tower else []):
            raise RuntimeError(f"the trainer gave the engine no weights for {missing}")
        self.regions = reads.regions if reads else self.regions

    def _for_loaders(self, bucket: Bucket, reads: Reads | None) -> Iterator[tuple[str, Tensor]]:
        for name, given in bucket.items():
            if isinstance(given, Part) and not given.values.numel():
                continue
            tensor = given.padded() if isinstance(given, Part) else given
            if name == SOFT_PROMPT:
                self._prefix = tensor.to("cpu", copy=True)
                continue
            if self._tower and is_tower(name):
                self._tower.load(name, tensor)
                continue
            # To quantise, vLLM holds on to a tensor until its layer is whole, and a bucket is reused.
            if reads or self._is_quantised:
                tensor = tensor.clone(memory_format=torch.contiguous_format)
            if reads and tensor.ndim == 2:
                reads.watch(name, tensor)
            yield name, tensor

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
