"""How many workers should hold only engines, by a rule of thumb that docs/planning.md states."""

from dataclasses import replace

from rlhf.cli.plan.layouts import NODE_GPUS
from rlhf.cli.plan.search import Search
from workers.memory.choice import Choice
from workers.memory.phases import cache_bytes_per_token
from workers.memory.state import ByteCounter
from workers.settings import ENGINE_LIMITS
from workers.spec import WorkerSpec

_FLOPS_PER_BYTE = 160  # that a GPU computes in the time in which it reads one
_SPLITS_TRIED = 4


def proposed_split(search: Search, spec: WorkerSpec, shared: Choice) -> Choice | None:
    """Of the splits that fit, the one whose slower side is fastest. `shared` is the best without one."""
    assert spec.rollout
    workers = search.workers
    generating, training = _costs_per_token(shared, workers, search.counter)
    unit = 1 if workers <= 2 * NODE_GPUS else max(NODE_GPUS, workers // 16)
    splits = sorted(range(unit, workers, unit), key=lambda n: max(generating / n, training / (workers - n)))
    for engines in splits[:_SPLITS_TRIED]:
        apart = replace(spec, rollout=spec.rollout.model_copy(update={"workers": engines}))
        if search.fits(apart):
            return search.ranked(apart)[0]
    return None


def _costs_per_token(shared: Choice, workers: int, counter: ByteCounter) -> tuple[float, float]:
    """Of generating and of training, in FLOPs. Decoding also reads the cache and the weights."""
    spec = shared.spec
    assert spec.rollout
    tp, mean_context, actor = spec.rollout.tp, spec.context / 2, counter.whole(spec.roles["actor"])
    at_once = min(
        ENGINE_LIMITS["max_num_seqs"],
        shared.estimate.cache_tokens / mean_context,
        spec.step_samples * tp / workers,
    )
    read = tp * cache_bytes_per_token(spec, counter) * mean_context + actor.weights / max(at_once, 1)
    training = sum(map(counter.flops, spec.roles.values()))
    return 2 * counter.active(spec.roles["actor"]) + _FLOPS_PER_BYTE * read, training
