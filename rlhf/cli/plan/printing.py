"""Working out a plan, and printing it."""

from collections import defaultdict

import torch

from models.errors import UserError
from rlhf import console
from rlhf.cli.plan.layouts import layout_keys
from rlhf.cli.plan.search import Search
from rlhf.cli.plan.split import proposed_split
from rlhf.cli.plan.workload import planned_spec
from rlhf.config.loading import format_override
from rlhf.config.schemas import PlanConfig
from workers.cluster.connection import local_gpus
from workers.layout import check_layout
from workers.memory.choice import Choice, with_engine_share
from workers.memory.phases import GIB, USABLE, Parts, checkpoint_bytes
from workers.memory.resolve import chosen_keys, gpu_bytes
from workers.memory.state import ByteCounter
from workers.spec import WorkerSpec

_SHOWN = 8
_RULE = (
    "The cost is a rule of thumb, not a timing. It grows with recomputation, offloading, TP, CP, EP, a\n"
    "pipeline's idle time, small micro-batches, a tight KV cache and idle replicas: see docs/planning.md."
)


def plan(config: PlanConfig) -> None:
    workers = config.cluster.workers or local_gpus(config.cluster) or 1
    capacity = config.cluster.gpu_bytes or gpu_bytes()
    if not capacity:
        raise UserError("cluster.gpu is required where there is no GPU: a name such as h100, or its GiB")
    spec, source = planned_spec(config)
    counter = ByteCounter(getattr(torch, spec.dtype_on(gpu=True)).itemsize)
    search = Search(config, workers, capacity, counter)
    choices = search.ranked(spec, _SHOWN)
    if not choices:
        check_layout(spec, workers)
        raise UserError(f"no layout of {workers} workers has the given parallel.* and rollout.tp")

    _show_question(spec, source, counter)
    console.say(f"GPUs: {workers:,} of {capacity / GIB:.3g} GiB, of which a layout may take {USABLE:.0%}.")
    best, fitting = choices[0], [choice for choice in choices if choice.fits]
    if not fitting:
        _show_memory(f"the smallest layout, {_overrides(best.spec)}", best, counter)
        remedies = list(search.remedies(spec)) or ["a smaller model, or shorter sequences"]
        raise UserError("\n  ".join(["no layout fits. Each of these would do:", *remedies]))

    console.say("\nThe cheapest layouts that fit, by relative time:", "bold")
    heads = ("overrides", "replicas", "tokens", "recompute", "offload", "GiB", "cost")
    console.show_table(heads, [_row(choice, workers) for choice in fitting])
    console.say(_RULE, "dim")
    _show_memory("the first", best, counter)
    console.say("\nAdd to rlhf train:", "bold")
    console.say(f"  cluster.workers={workers} {_overrides(best.spec)}")
    if chosen := chosen_keys(spec, with_engine_share(best, capacity)):
        console.say("It chooses these by itself, from the real GPU and data:")
        console.say("  " + " ".join(format_override(key, value) for key, value in chosen.items()))
    if not spec.engine_workers and (apart := proposed_split(search, spec, best)):
        console.say("\nOr, to generate while training, with samples that are a step old:", "bold")
        console.say(f"  cluster.workers={workers} {_overrides(apart.spec)} rollout.lag=1")


def _overrides(spec: WorkerSpec, between: str = " ") -> str:
    """`between` stands in front of each role's own keys."""
    keys = layout_keys(spec) | ({"rollout.workers": spec.engine_workers} if spec.engine_workers else {})
    sections = defaultdict(list)
    for key, value in keys.items():
        sections[key.rpartition("parallel.")[0]].append(f"{key}={value}")
    return between.join(" ".join(each) for each in sections.values())


def _row(choice: Choice, workers: int) -> list[str]:
    layout = choice.spec.parallel
    cells = (
        (workers - choice.spec.engine_workers) // layout.replica_size,
        choice.spec.micro_tokens,
        "all" if layout.recompute is True else layout.recompute or "no",
    )
    figures = (f"{choice.estimate.peak / GIB:.1f}", f"{choice.cost:.2f}")
    return [_overrides(choice.spec, "\n"), *map(str, cells), str(layout.offload), *figures]


def _show_question(spec: WorkerSpec, source: str, counter: ByteCounter) -> None:
    assert spec.rollout
    counts = {name: counter.whole(role).parameters for name, role in spec.roles.items() if not role.base_of}
    models = ", ".join(f"{name} {count:,}" for name, count in counts.items())
    console.say(f"Parameters, in {spec.dtype_on(gpu=True)}: {models}.")
    limit = spec.rollout.max_response_tokens
    console.say(f"A step: {spec.step_samples:,} responses of up to {limit:,} tokens.")
    console.say(f"Prompts: up to {spec.context - limit:,} tokens ({source}).")
    if vision := spec.roles["actor"].vision:
        tower = counter.tower(spec.roles["actor"])
        kind = "trained, and counted with the actor" if vision.trained else "frozen"
        console.say(
            f"Images: up to {tower.most_tokens:,} of those tokens each. "
            f"The tower has {tower.parameters:,} parameters, and is {kind}."
        )


def _show_memory(which: str, choice: Choice, counter: ByteCounter) -> None:
    memory = choice.estimate
    console.say(f"\nGiB on the fullest GPU under {which}:", "bold")
    heads = ("phase", *(name.replace("kv_", "KV ") for name in Parts._fields), "total")
    rows = [
        [name, *(f"{size / GIB:.1f}" for size in (*parts, sum(parts)))]
        for name, parts in memory.phases.items()
    ]
    console.show_table(heads, rows)
    console.say(f"An engine's KV cache holds {memory.cache_tokens:,} tokens.")
    console.say(f"Host memory: {memory.host / GIB:,.1f} GiB for each worker.")
    console.say(f"A checkpoint: {checkpoint_bytes(choice.spec, counter) / GIB:,.2f} GiB.")
