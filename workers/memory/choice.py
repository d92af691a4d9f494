"""Choosing the memory settings that the user has left open. None of them changes a result."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product
from math import ceil, floor, inf, log2
from typing import Any

from workers.memory.phases import Estimate, estimate, least_estimate
from workers.memory.state import ByteCounter
from workers.settings import ParallelSettings
from workers.spec import WorkerSpec

# Rules of thumb for what a step's time is multiplied by.
_CRAMPED = 1.25
_RECOMPUTING = 1.3  # of all layers
_EACH_UPDATE = 1.05  # offloading between the updates of one step
_OFFLOADING = {"none": 1.0, "optimizer": 1.05, "all": 1.1}
_DOUBLING = 1.05  # of tensor, context or expert parallelism, in the trainer or the engine
_OWN_LAYOUT = 1.01  # each further one, so that none is chosen for next to nothing
_OVERHEAD_TOKENS = 256  # what starting a micro-batch costs


@dataclass(frozen=True)
class Choice:
    spec: WorkerSpec
    estimate: Estimate
    fits: bool
    cost: float


def choose(spec: WorkerSpec, workers: int, capacity: int, counter: ByteCounter) -> Choice:
    """The cheapest settings that fit, or else those that need the least memory."""
    trained = [(role, spec.layout_of(name)) for name, role in spec.roles.items() if role.optimizer]
    # Of the deepest pipeline chunk.
    layers = max((ceil(counter.shape(role).layers / (x.pp * x.vpp)) for role, x in trained), default=0)
    work = _work(spec, counter)
    amounts = _recomputing(spec.parallel.recompute, layers)

    def cost(option: WorkerSpec, recompute: bool | int) -> float:
        share = _with(option, recompute=recompute).parallel.recomputed(layers) / max(layers, 1)
        return _cost(option, workers, work) * (1 + (_RECOMPUTING - 1) * share)

    def tried(option: WorkerSpec, recompute: bool | int) -> Choice:
        option = _with(option, recompute=recompute)
        memory = estimate(option, workers, capacity, counter)
        return Choice(
            option, memory, memory.fits(capacity), cost(option, recompute) * _CRAMPED**memory.cramped
        )

    def least_recomputing(option: WorkerSpec) -> Choice:
        if (least := tried(option, amounts[0])).fits or len(amounts) == 1:
            return least
        if not (most := tried(option, amounts[-1])).fits:
            return most
        return tried(
            option, amounts[bisect_left(amounts, True, 1, key=lambda each: tried(option, each).fits)]
        )

    options = list(_options(spec))
    if not (smallest := tried(options[-1], amounts[-1])).fits:
        return smallest
    fitting: list[Choice] = []
    for option in sorted(options, key=lambda each: _cost(each, workers, work)):
        if any(each.cost <= cost(option, amounts[0]) for each in fitting):
            break
        if (choice := least_recomputing(option)).fits:
            fitting.append(choice)
    return min(fitting, key=lambda each: each.cost)


def at_best(spec: WorkerSpec, workers: int, capacity: int, counter: ByteCounter) -> Choice:
    """A quick bound: `choose` fits only if this does, and gives no lower cost and no lower peak."""
    memory = least_estimate(spec, workers, capacity, counter)
    if not memory.fits(capacity):
        return Choice(spec, memory, False, inf)
    options, work = _options(_with(spec, offload=spec.parallel.offload or "none")), _work(spec, counter)
    cost = min(_cost(option, workers, work) for option in options)
    return Choice(spec, memory, True, cost * _CRAMPED**memory.cramped)


def _work(spec: WorkerSpec, counter: ByteCounter) -> dict[ParallelSettings, float]:
    """Each distinct layout's share of the trainers' FLOPs. To a dense model, `ep` makes no difference."""
    layouts = {name: spec.layout_of(name) for name in spec.roles}
    for name, layout in layouts.items():
        if layout.ep > 1 and not counter.shape(spec.roles[name]).experts:
            layouts[name] = layout.model_copy(update={"ep": 1})
    distinct = {each.sizes: each for each in layouts.values()}
    if len(distinct) == 1:  # without building any model to count its parameters
        return dict.fromkeys(distinct.values(), 1.0)
    flops: Counter[ParallelSettings] = Counter()
    for name, layout in layouts.items():
        flops[distinct[layout.sizes]] += counter.flops(spec.roles[name])
    return {layout: count / flops.total() for layout, count in flops.items()}


def _cost(spec: WorkerSpec, workers: int, work: dict[ParallelSettings, float]) -> float:
    """A step's time without recomputation, relative to plain data parallelism with memory to spare.

    docs/planning.md states it.
    """
    memory, trainers = spec.parallel, workers - spec.engine_workers
    between_updates = spec.step_updates > 1 and memory.offloads_optimizer and not memory.keep_optimizer
    return (
        _OFFLOADING[memory.offload or "none"]
        * (_EACH_UPDATE if between_updates else 1)
        * _DOUBLING ** log2(spec.rollout.tp if spec.rollout else 1)
        * _OWN_LAYOUT ** (len({spec.layout_of(name).sizes for name in spec.roles}) - 1)
        * sum(share * _layout_cost(spec, layout, trainers) for layout, share in work.items())
    )


def _layout_cost(spec: WorkerSpec, layout: ParallelSettings, trainers: int) -> float:
    budget = spec.micro_tokens_on(gpu=True)
    samples = spec.update_samples * layout.replica_size / trainers  # for each replica
    micro_batches = max(1, min(samples, max(layout.pp, samples * spec.context / 2 / budget)))
    return (
        _DOUBLING ** log2(layout.tp * layout.cp * layout.ep)
        * (1 + _OVERHEAD_TOKENS * layout.cp / budget)
        * (1 + (layout.pp - 1) / (micro_batches * layout.vpp))  # the pipeline fills and drains
        / min(1, samples)  # replicas without a sample
    )


def with_engine_share(choice: Choice, total: int) -> WorkerSpec:
    """vLLM takes its share as a fraction of the GPU's `total` bytes."""
    rollout = choice.spec.rollout
    if rollout is None or rollout.engine.keys() & {"gpu_memory_utilization", "kv_cache_memory_bytes"}:
        return choice.spec
    share = min(0.9, max(0.01, floor(1000 * choice.estimate.engine / total) / 1000))
    engine = rollout.engine | {"gpu_memory_utilization": share}
    return replace(choice.spec, rollout=rollout.model_copy(update={"engine": engine}))


def _recomputing(given: bool | int | None, layers: int) -> list[bool | int]:
    """The values to try for `parallel.recompute`, from the fastest to the smallest."""
    if given is not None:
        return [given]
    return [False, *range(1, layers), True] if layers else [False]


def _options(spec: WorkerSpec) -> Iterator[WorkerSpec]:
    """All but `parallel.recompute`. The last needs the least memory."""
    layout = spec.parallel
    may_keep = layout.keep_optimizer is None and spec.step_updates > 1
    offloading = (layout.offload,) if layout.offload else tuple(_OFFLOADING)
    # Below the longest sequence a smaller budget saves nothing, since that sequence runs whole.
    budgets = [
        tokens * layout.cp for tokens in (8192, 4096, 2048, 1024) if 2 * tokens * layout.cp > spec.context
    ]
    budgets = [spec.micro_tokens] if spec.micro_tokens else budgets or [8192 * layout.cp]
    for offload, budget in product(offloading, budgets):
        for keep in (True, False) if may_keep and offload != "none" else (layout.keep_optimizer,):
            yield replace(_with(spec, offload=offload, keep_optimizer=keep), micro_tokens=budget)


def _with(spec: WorkerSpec, **layout: Any) -> WorkerSpec:
    return replace(spec, parallel=spec.parallel.model_copy(update=layout))
