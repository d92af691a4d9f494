"""The layouts that fit, and what would have to change for one to."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from math import lcm

from models.files.adapters import Lora
from rlhf.config.schemas import PlanConfig
from workers.layout import engine_sizes, roles_by_layout, trainer_layouts
from workers.memory.choice import Choice, choose
from workers.memory.phases import GIB
from workers.memory.state import ByteCounter
from workers.settings import GPU_GIB, ParallelSettings
from workers.spec import WorkerSpec

NODE_GPUS = 8
_MOST_WORKERS = 4096
_LORA_RANK = 16


class Search:
    """Only over what the user has left open."""

    def __init__(self, config: PlanConfig, counter: ByteCounter) -> None:
        self._counter = counter
        self._given = config.parallel.model_dump(
            include=config.parallel.model_fields_set & {"tp", "pp", "cp", "ep"}
        )
        self._engine = config.rollout.tp if "tp" in config.rollout.model_fields_set else None

    def ranked(self, spec: WorkerSpec, workers: int, capacity: int) -> list[Choice]:
        """Each of the trainer's layouts with its best engine: by cost if it fits, and after those by peak."""

        def rank(choice: Choice) -> tuple[bool, float, list[int]]:
            totals = sorted(map(sum, choice.estimate.phases.values()), reverse=True)
            return not choice.fits, choice.cost if choice.fits else 0, totals

        best: dict[ParallelSettings, Choice] = {}
        for each in self._candidates(spec, workers):
            known = best.get(each.parallel)
            if (
                known is None
                or not known.fits
                or known.estimate.cramped
                or known.spec.parallel.offload != "none"
            ):
                choice = choose(each, workers, capacity, self._counter)
                best[each.parallel] = min(known or choice, choice, key=rank)
        return sorted(best.values(), key=rank)

    def remedies(self, spec: WorkerSpec, workers: int, capacity: int) -> Iterator[str]:
        """Changes of which each alone makes a layout fit."""
        powers = range((workers - spec.engine_workers).bit_length(), _MOST_WORKERS.bit_length())
        counts = (spec.engine_workers + 2**power for power in powers)
        if more := next((count for count in counts if self._fits(spec, count, capacity)), None):
            yield f"cluster.workers={more}"
        larger = (name for name in sorted(GPU_GIB, key=GPU_GIB.__getitem__) if GPU_GIB[name] * GIB > capacity)
        if gpu := next((name for name in larger if self._fits(spec, workers, GPU_GIB[name] * GIB)), None):
            yield f"cluster.gpu={gpu}"
        for change, lighter in _lighter(spec).items():
            if lighter != spec and self._fits(lighter, workers, capacity):
                yield change
        if self._given or self._engine:
            given, engine, self._given, self._engine = self._given, self._engine, {}, None
            if self._fits(spec, workers, capacity):
                yield "leaving the parallel sizes and rollout.tp to the plan"
            self._given, self._engine = given, engine

    def _fits(self, spec: WorkerSpec, workers: int, capacity: int) -> bool:
        widest_first = reversed(list(self._candidates(spec, workers)))
        return any(choose(each, workers, capacity, self._counter).fits for each in widest_first)

    def _candidates(self, spec: WorkerSpec, workers: int) -> Iterator[WorkerSpec]:
        assert spec.rollout
        vpp, sharded = spec.parallel.vpp, [role for role in spec.roles.values() if role.head != "classifier"]
        layers = min(role.config.num_hidden_layers for role in sharded)
        sizes = engine_sizes(spec, spec.engine_workers or workers)
        engines = [tp for tp in sizes if self._engine in (None, tp)]
        node = max(NODE_GPUS, lcm(self._given.get("tp", 1), self._engine or 1))
        layouts = trainer_layouts(
            roles_by_layout(spec)["parallel"], spec.parallel, workers - spec.engine_workers
        )
        for layout, engine in product(layouts, engines):
            as_given = all(getattr(layout, name) == size for name, size in self._given.items())
            if as_given and lcm(layout.tp, engine) <= node and (vpp == 1 or 1 < layout.pp <= layers // vpp):
                rollout = spec.rollout.model_copy(update={"tp": engine})
                yield replace(spec, parallel=layout.model_copy(update={"vpp": vpp}), rollout=rollout)


def _lighter(spec: WorkerSpec) -> dict[str, WorkerSpec]:
    """Versions of the run that need less memory, each under the change that gives it."""
    assert spec.rollout

    def without(*names: str) -> dict:
        return {name: role for name, role in spec.roles.items() if name not in names}

    adapted = without("critic", "reference")
    adapted["actor"] = replace(adapted["actor"], adapter=Lora(_LORA_RANK, 1, 0))
    shares = ("gpu_memory_utilization", "kv_cache_memory_bytes")
    engine = {name: value for name, value in spec.rollout.engine.items() if name not in shares}
    opened = replace(
        spec,
        micro_tokens=None,
        parallel=spec.parallel.model_copy(update=dict.fromkeys(("recompute", "offload", "keep_optimizer"))),
        rollout=spec.rollout.model_copy(update={"engine": engine}),
    )
    lighter = {
        "leaving the memory settings to the plan": opened,
        "algorithm=grpo, which has no critic": replace(spec, roles=without("critic")),
    }
    if not spec.roles["actor"].adapter:
        lighter[f"algorithm=grpo model.lora.rank={_LORA_RANK}"] = replace(spec, roles=adapted)
    return lighter
