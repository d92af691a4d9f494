"""A run's memory settings, made definite on a worker before its models are built."""

from dataclasses import dataclass, replace
from typing import Any

import torch

from workers.spec import WorkerSpec


@dataclass(frozen=True)
class MemorySettings:
    spec: WorkerSpec
    chosen: dict[str, Any]  # the keys that were open, with their values
    peak: int = 0  # bytes, as estimated; 0 where nothing was planned
    capacity: int = 0
    fits: bool = True


def gpu_bytes() -> int:
    """0 on a CPU."""
    return torch.cuda.get_device_properties(0).total_memory if torch.cuda.is_available() else 0


def resolve_memory(spec: WorkerSpec, workers: int, actual: int, named: int) -> MemorySettings:
    """Plans for the smaller of the `actual` GPU and the one `named` in the settings, where there are any."""
    capacity = min(filter(None, (actual, named)), default=0)
    if not capacity:
        given = spec.parallel
        filled: dict[str, Any] = {"recompute": given.recompute or False, "offload": given.offload or "none"}
        if given.offloads_optimizer and given.keep_optimizer is None:
            filled["keep_optimizer"] = True
        parallel = given.model_copy(update=filled)
        definite = replace(spec, parallel=parallel, micro_tokens=spec.micro_tokens_on(gpu=False))
        return MemorySettings(definite, chosen_keys(spec, definite))

    from workers.memory.choice import choose, with_engine_share  # and with it Megatron
    from workers.memory.state import ByteCounter

    choice = choose(spec, workers, capacity, ByteCounter(getattr(torch, spec.dtype_on(actual > 0)).itemsize))
    definite = with_engine_share(choice, actual) if actual else choice.spec
    return MemorySettings(definite, chosen_keys(spec, definite), choice.estimate.peak, capacity, choice.fits)


def chosen_keys(given: WorkerSpec, definite: WorkerSpec) -> dict[str, Any]:
    before, after = (
        {
            "batch.micro_tokens": spec.micro_tokens,
            "parallel.recompute": spec.parallel.recompute,
            "parallel.offload": spec.parallel.offload,
            "parallel.keep_optimizer": spec.parallel.keep_optimizer,
            "rollout.engine.gpu_memory_utilization": spec.rollout
            and spec.rollout.engine.get("gpu_memory_utilization"),
        }
        for spec in (given, definite)
    )
    return {key: value for key, value in after.items() if value != before[key]}
