"""Choosing the memory settings that the user has left open. None of them changes a result."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product
from math import floor, log2

from workers.memory.phases import Estimate, estimate
from workers.memory.state import ByteCounter
from workers.spec import WorkerSpec

# Rules of thumb for what a step's time is multiplied by.
_RECOMPUTING, _CRAMPED = 1.3, 1.25
_OFFLOADING = {"none": 1.0, "optimizer": 1.05, "all": 1.1}
_DOUBLING = 1.05  # of tensor, context or expert parallelism, in the trainer or the engine
_OVERHEAD_TOKENS = 256  # what starting a micro-batch costs


@dataclass(frozen=True)
class Choice:
    spec: WorkerSpec
    estimate: Estimate
    fits: bool
    cost: float


def choose(spec: WorkerSpec, workers: int, capacity: int, counter: ByteCounter) -> Choice:
    """The cheapest settings that fit, or else those that need the least memory."""

    def tried(option: WorkerSpec) -> Choice:
        memory = estimate(option, workers, capacity, counter)
        return Choice(option, memory, memory.fits(capacity), cost(option, workers) * _CRAMPED**memory.cramped)

    options = list(_options(spec))
    best = tried(options[-1])
    for option in sorted(options, key=lambda each: cost(each, workers)) if best.fits else ():
        if cost(option, workers) >= best.cost:
            break
        if (choice := tried(option)).fits and choice.cost < best.cost:
            best = choice
    return best


def cost(spec: WorkerSpec, workers: int) -> float:
    """A step's time relative to plain data parallelism with memory to spare. docs/planning.md states it."""
    layout, budget = spec.parallel, spec.micro_tokens_on(gpu=True)
    samples = spec.update_samples * layout.replica_size / (workers - spec.engine_workers)  # for each replica
    micro_batches = max(1, min(samples, max(layout.pp, samples * spec.context / 2 / budget)))
    doublings = log2(layout.tp * layout.cp * layout.ep * (spec.rollout.tp if spec.rollout else 1))
    return (
        (_RECOMPUTING if layout.recompute else 1)
        * _OFFLOADING[layout.offload or "none"]
        * _DOUBLING**doublings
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


def _options(spec: WorkerSpec) -> Iterator[WorkerSpec]:
    """The last needs the least memory."""
    layout = spec.parallel
    recomputing = (False, True) if layout.recompute is None else (layout.recompute,)
    if not any(role.optimizer for role in spec.roles.values()):
        recomputing = recomputing[:1]
    offloading = (layout.offload,) if layout.offload else tuple(_OFFLOADING)
    # Below the longest sequence a smaller budget saves nothing, since that sequence runs whole.
    budgets = [
        tokens * layout.cp for tokens in (8192, 4096, 2048, 1024) if 2 * tokens * layout.cp > spec.context
    ]
    budgets = [spec.micro_tokens] if spec.micro_tokens else budgets or [8192 * layout.cp]
    for recompute, offload, budget in product(recomputing, offloading, budgets):
        parallel = layout.model_copy(update={"recompute": recompute, "offload": offload})
        yield replace(spec, parallel=parallel, micro_tokens=budget)
