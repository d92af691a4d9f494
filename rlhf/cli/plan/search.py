"""The layouts that fit, and what would have to change for one to."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import cycle

from models.errors import UserError
from models.files.adapters import Lora
from rlhf.cli.plan.layouts import Layouts
from rlhf.config.schemas import PlanConfig
from workers.layout import check_layout
from workers.memory.choice import Choice, at_best, choose
from workers.memory.phases import GIB
from workers.memory.state import ByteCounter
from workers.settings import GPU_GIB
from workers.spec import WorkerSpec

_MOST_WORKERS = 4096
_LORA_RANK = 16


@dataclass(frozen=True)
class Search:
    """Only over what the user has left open. Without a `config`, that is every size."""

    config: PlanConfig | None
    workers: int
    capacity: int  # of a GPU, in bytes
    counter: ByteCounter

    def ranked(self, spec: WorkerSpec, count: int = 1) -> list[Choice]:
        """The best layouts, each with its best engine: by cost those that fit, and then by their peaks.

        In all but the first, the roles share their layout as far as the settings let them.
        """
        layouts = Layouts(spec, self.workers, self.capacity, self.counter, self.config)
        choices = self._best(layouts.shared(), count)
        choices = choices or self._best(layouts.narrowest(), 1)
        if not choices:
            return []
        # One section after another takes its best layout beside the others', until none changes.
        # All their combinations would be millions on a large cluster.
        best, moves, unchanged = choices[0], layouts.moves(), 0
        for moving in cycle(moves):
            (found,) = self._best(layouts.neighbours(best.spec, moving), 1, best)
            best, unchanged = found, unchanged + 1 if found is best else 1
            if unchanged == len(moves):
                break
        return choices if best is choices[0] else [best, *choices][:count]

    def _best(self, specs: Iterable[WorkerSpec], count: int, known: Choice | None = None) -> list[Choice]:
        """The memory settings are worked out only for those whose bound leaves them a chance."""
        best = [known] if known else []
        for bound in sorted(map(self._bound, specs), key=_rank):
            # If nothing fits, only the smallest is shown.
            if best and _rank(bound)[:2] > _rank(best[-1])[:2] and (len(best) == count or not bound.fits):
                break
            same = [each for each in best if _sizes(each) == _sizes(bound)]
            if same and _rank(bound)[:2] > _rank(same[0])[:2]:
                continue
            choice = choose(bound.spec, self.workers, self.capacity, self.counter)
            others = [each for each in best if _sizes(each) != _sizes(bound)]
            ranked = sorted([*others, min([*same, choice], key=_rank)], key=_rank)[:count]
            if any(each is choice for each in ranked) and _can_run(bound.spec, self.workers):
                best = ranked
        return best

    def _bound(self, spec: WorkerSpec) -> Choice:
        return at_best(spec, self.workers, self.capacity, self.counter)

    def remedies(self, spec: WorkerSpec) -> Iterator[str]:
        """Changes of which each alone makes a layout fit."""
        powers = range((self.workers - spec.engine_workers).bit_length(), _MOST_WORKERS.bit_length())
        counts = (spec.engine_workers + 2**power for power in powers)
        if more := next((count for count in counts if replace(self, workers=count).fits(spec)), None):
            yield f"cluster.workers={more}"
        sizes = {name: GPU_GIB[name] * GIB for name in sorted(GPU_GIB, key=GPU_GIB.__getitem__)}
        larger = (name for name, size in sizes.items() if size > self.capacity)
        if gpu := next((name for name in larger if replace(self, capacity=sizes[name]).fits(spec)), None):
            yield f"cluster.gpu={gpu}"
        for change, lighter in _lighter(spec).items():
            if lighter != spec and self.fits(lighter):
                yield change
        if replace(self, config=None).fits(spec):
            yield "leaving the parallel sizes and rollout.tp to the plan"

    def fits(self, spec: WorkerSpec) -> bool:
        """Whether some layout does, which is much quicker to find than the best."""
        layouts = Layouts(spec, self.workers, self.capacity, self.counter, self.config)
        if not all(self._bound(each).fits for each in layouts.thinnest()):
            return False
        hopeful = [each for each in layouts.shared() if self._bound(each).fits]
        if any(choose(each, self.workers, self.capacity, self.counter).fits for each in reversed(hopeful)):
            return True
        # Layouts of their own seldom save copies of one model, and the search would take much longer.
        are_unlike = any(role.config is not spec.roles["actor"].config for role in spec.roles.values())
        return are_unlike and any(each.fits for each in self.ranked(spec))


def _rank(choice: Choice) -> tuple[bool, float, list[int]]:
    totals = sorted(map(sum, choice.estimate.phases.values()), reverse=True)
    return not choice.fits, choice.cost if choice.fits else totals[0], totals


def _sizes(choice: Choice) -> list[tuple[int, ...]]:
    return [choice.spec.layout_of(name).sizes for name in choice.spec.roles]


def _can_run(spec: WorkerSpec, workers: int) -> bool:
    try:
        check_layout(spec, workers)
    except UserError:
        return False
    return True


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
