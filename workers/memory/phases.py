"""What the fullest GPU holds in each phase of a step."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from math import ceil
from pathlib import Path
from typing import NamedTuple

from models.families.blueprint import Blueprint
from models.files.adapters import prefix_length
from models.parallel.spans import split, split_heads
from models.vision.features import CACHE_BYTES
from workers.memory.activations import Pass, Shape
from workers.memory.state import ByteCounter, Place, State
from workers.settings import ENGINE_LIMITS, ParallelSettings, RolloutSettings
from workers.spec import WorkerSpec

GIB = 2**30
USABLE = 0.9  # of a GPU; the rest is for fragmentation and for what the estimates miss
# Allowances, not measurements: CUDA with the sleeping engine, NCCL, CUDA graphs, and a worker's process.
_RUNTIME, _NCCL, _GRAPHS, _PROCESS = 3 * GIB, GIB, GIB, 6 * GIB
_WRITING = 2 * GIB  # of host memory: one file of an export, or one block of a checkpoint


class Parts(NamedTuple):
    weights: int = 0
    gradients: int = 0
    optimizer: int = 0
    activations: int = 0
    kv_cache: int = 0
    runtime: int = 0

    def plus(self, **more: int) -> "Parts":
        return self._replace(**{name: getattr(self, name) + size for name, size in more.items()})


@dataclass(frozen=True)
class Estimate:
    phases: dict[str, Parts]
    host: int  # for each worker
    engine: int = 0  # vLLM's share: its weights, workspace and KV cache
    cache_tokens: int = 0
    cramped: bool = False  # the KV cache will make samples wait
    starved: bool = False  # it cannot hold even one

    @property
    def peak(self) -> int:
        return max(map(sum, self.phases.values()))

    def fits(self, capacity: int) -> bool:
        return self.peak <= USABLE * capacity and not self.starved


def estimate(spec: WorkerSpec, workers: int, capacity: int, counter: ByteCounter) -> Estimate:
    """Unless the settings fix its share, the engine takes what it can use of what `capacity` leaves."""
    phases: dict[str, Parts] = {}
    host = 0
    for rank in _fullest_ranks(spec, workers - spec.engine_workers, counter):
        host = max(host, rank.host())
        for name, parts in rank.phases():
            phases[name] = max(phases.get(name, parts), parts, key=sum)
    return (
        _with_engine(phases, host, spec, workers, capacity, counter)
        if spec.rollout
        else Estimate(phases, host)
    )


def least_estimate(spec: WorkerSpec, workers: int, capacity: int, counter: ByteCounter) -> Estimate:
    """Quickly, what no memory setting goes below: the largest role's state, and the engine by itself."""
    trainers = workers - spec.engine_workers
    state = max(counter.least(role, spec.layout_of(name), trainers) for name, role in spec.roles.items())
    phases = {"state": Parts(weights=int(state)), "sync": Parts(), "generate": Parts(runtime=_RUNTIME)}
    return _with_engine(phases, 0, spec, workers, capacity, counter) if spec.rollout else Estimate(phases, 0)


def _with_engine(
    phases: dict[str, Parts], host: int, spec: WorkerSpec, workers: int, capacity: int, counter: ByteCounter
) -> Estimate:
    assert spec.rollout
    actor, arguments, tp = spec.roles["actor"], ENGINE_LIMITS | spec.rollout.engine, spec.rollout.tp
    shape, weights = counter.shape(actor), counter.whole(replace(actor, vision=None), tp).weights
    weights += _draft_bytes(spec.rollout, weights // shape.layers)
    most_sequences, most_tokens = (int(arguments[name] or ENGINE_LIMITS[name]) for name in ENGINE_LIMITS)
    prefill = Pass(*_in_engine(shape, tp), 0, most_tokens, counter.itemsize)
    workspace = _GRAPHS + prefill.layer() + 16 * most_sequences * shape.vocabulary  # logits, in four copies
    workspace += most_sequences * _latent_page_bytes(shape, tp, counter.itemsize, spec.rollout.fp8)
    awake, tower = phases["generate"], 0
    if vision := actor.vision:
        # vLLM holds a step's features, and DeepStack's once more. The tower lies outside its share.
        workspace += (max(most_tokens, spec.context) + most_tokens) * vision.width * counter.itemsize
        tower = (
            counter.tower(actor).parameters * counter.itemsize if vision.trained or spec.engine_workers else 0
        )
        awake = awake.plus(activations=counter.tower(actor).activations(spec.context, counter.itemsize))
    awake = awake.plus(weights=weights + tower, activations=workspace)

    per_token = cache_bytes_per_token(spec, counter)
    one = per_token * (spec.context + prefix_length(actor.adapter) + 32)  # blocks are rounded up
    # A state for each drafted token, or else one more for the prefix cache.
    one += _recurrent_bytes(shape, tp) * (1 + spec.rollout.draft_tokens if spec.rollout.speculate else 2)
    in_flight = spec.step_samples * min(spec.rollout.segments, 2)  # most carried samples have ended
    wanted = one * min(most_sequences, ceil(in_flight * tp / (spec.engine_workers or workers)))
    if arguments.get("kv_cache_memory_bytes"):
        cache = int(arguments["kv_cache_memory_bytes"])
    elif arguments.get("gpu_memory_utilization"):
        cache = max(0, int(float(arguments["gpu_memory_utilization"]) * capacity) - weights - workspace)
    else:  # never so little that a low guess at the workspace would leave vLLM none
        cache = max(one + GIB, min(wanted, int(USABLE * capacity) - sum(awake)))
    sync = phases["sync"] if spec.engine_workers else phases["sync"].plus(weights=weights + tower)
    if spec.engine_workers and actor.adapter:  # such an engine keeps its part of the base model on the host
        host = max(host, _PROCESS + weights)
    return Estimate(
        phases | {"sync": sync, "generate": awake.plus(kv_cache=cache)},
        host,
        engine=weights + workspace + cache,
        cache_tokens=cache // per_token,
        cramped=cache < min(wanted / 2, capacity / 4),
        starved=cache < one,
    )


@functools.lru_cache(maxsize=1024)
def _in_engine(shape: Shape, tp: int) -> tuple[Shape, ParallelSettings]:
    """The same objects each time, since `Pass` remembers its widths by them."""
    return replace(shape, ported=True), ParallelSettings(tp=tp, sequence=False)


def cache_bytes_per_token(spec: WorkerSpec, counter: ByteCounter) -> int:
    """On one rank of an engine."""
    assert spec.rollout
    shape, itemsize = counter.shape(spec.roles["actor"]), 1 if spec.rollout.fp8 else counter.itemsize
    family = shape.family or Blueprint(0)
    caching = [
        sizes
        for layer, sizes in enumerate(shape.by_layer)
        if family.has_attention(layer)
        and family.layer_type(layer) != "linear_attention"
        and family.kv_source(layer) == layer
    ]
    if not (latent := family.latent):
        return sum(2 * ceil(x.kv_heads / spec.rollout.tp) * x.head_dim * itemsize for x in caching)
    per_layer = (latent.keys + latent.rotated) * itemsize  # every rank holds the whole latent
    if not (sparse := family.sparse):
        return len(caching) * per_layer
    # Here FP8 has a float32 scale for each 128 numbers, and leaves the rotated part. An indexer's is FP8.
    per_layer += (latent.keys // 32 + latent.rotated) * spec.rollout.fp8
    return len(caching) * per_layer + len(sparse.layers) * (sparse.width + sparse.width // 32)


def _draft_bytes(rollout: RolloutSettings, layer: int) -> int:
    """A draft head's files, as if no part of it were divided among the engine's ranks."""
    if rollout.speculate is None or rollout.speculate == "ngram":
        return 0
    if rollout.speculate == "mtp":  # about one more of the model's layers
        return layer
    files = Path(rollout.speculate).expanduser().glob("*")
    return sum(file.stat().st_size for file in files if file.suffix in (".safetensors", ".bin", ".pt"))


def _recurrent_bytes(shape: Shape, tp: int) -> int:
    """The float32 state of linear attention, for one sequence on one rank."""
    if not (shape.family and (delta := shape.family.recurrence)):
        return 0
    layers = shape.family.layer_types.count("linear_attention")
    return 4 * layers * ceil(delta.value_heads / tp) * delta.key_dim * delta.value_dim


def _latent_page_bytes(shape: Shape, tp: int, itemsize: int, fp8: bool) -> int:
    """vLLM keeps room to expand a page of latents for each sequence.

    That counts only beside recurrent layers, where a page is as large as one layer's state.
    """
    if not (shape.family and (latent := shape.family.latent) and (state := shape.family.recurrence)):
        return 0
    cached, expanded = (
        latent.keys + latent.rotated,
        (latent.unrotated + latent.value) * shape.sizes.heads // tp,
    )
    state_bytes = 4 * ceil(state.value_heads / tp) * state.key_dim * state.value_dim
    tokens = state_bytes // (cached * (1 if fp8 else itemsize)) + 192  # the convolution's state, and rounding
    return tokens * (cached + expanded) * itemsize


def checkpoint_bytes(spec: WorkerSpec, counter: ByteCounter) -> int:
    """A float32 weight and two moments for each trained number, and the weights of a model that is reset."""
    trained = sum(counter.whole(role).trained for role in spec.roles.values() if role.optimizer)
    return 12 * trained + 4 * sum(counter.whole(x).parameters for x in spec.roles.values() if x.reset_every)


def _fullest_ranks(spec: WorkerSpec, workers: int, counter: ByteCounter) -> list["_Rank"]:
    """The first rank at each layout's fullest places. Megatron counts `tp` fastest and `pp` slowest."""
    layouts = {name: spec.layout_of(name) for name in spec.roles}
    first_roles = {(each.tp, each.pp, each.vpp): spec.roles[name] for name, each in reversed(layouts.items())}
    numbers = {
        place.tp + place.pp * (workers // pp)
        for (tp, pp, vpp), role in first_roles.items()
        for place in _fullest_places(counter.shape(role), tp, pp, vpp)
    }
    return [_Rank(spec, layouts, workers, number, counter) for number in sorted(numbers)]


@functools.lru_cache(maxsize=1024)
def _fullest_places(shape: Shape, tp: int, pp: int, vpp: int) -> list[Place]:
    """Earlier ranks get the larger parts of all but the heads, and the last stage has the output layer."""
    queries = [len(each) for each, _ in split_heads(shape.sizes.heads, shape.sizes.kv_heads, tp)]
    stages = {0, pp - 1}
    if shape.experts:  # the first layers may be dense
        chunks, sparse = split(shape.layers, pp * vpp), set(shape.experts.layers)
        counts = [sum(len(sparse & {*range(x.start, x.stop)}) for x in chunks[at::pp]) for at in range(pp)]
        stages.add(counts.index(max(counts)))
    return [Place(rank, stage) for rank in {0, queries.index(max(queries))} for stage in stages]


class _Rank:
    """Follows what `Colocation` and `Optimizer` keep on the device. The engine is not yet counted."""

    def __init__(
        self,
        spec: WorkerSpec,
        layouts: dict[str, ParallelSettings],
        workers: int,
        rank: int,
        counter: ByteCounter,
    ) -> None:
        self._spec, self._layouts, self._counter = spec, layouts, counter
        self._places = {name: Place(rank % x.tp, rank // (workers // x.pp)) for name, x in layouts.items()}
        sets_of_groups = len({each.sizes for each in layouts.values()})
        self._runtime = _RUNTIME + (_NCCL * sets_of_groups if workers > 1 else 0)
        self._offload, self._parks = spec.parallel.offload, spec.parallel.offloads_optimizer
        self._states: dict[str, State] = {
            name: counter.state(role, layouts[name], workers, self._places[name])
            for name, role in spec.roles.items()
            if role.base_of is None
        }
        # A frozen tower stays on each device that has the first stage of one of its roles, or its engine.
        has_engine = bool(spec.rollout) and not spec.engine_workers
        self._frozen_towers = {
            role.folder: counter.tower(role).parameters * counter.itemsize
            for name, role in spec.roles.items()
            if role.vision and not role.vision.trained
            if not self._places[name].pp or (has_engine and name == "actor")
        }

    def phases(self) -> Iterator[tuple[str, Parts]]:
        spec = self._spec
        trained = {name: state for name, state in self._states.items() if spec.roles[name].optimizer}
        yield from (("start", parts) for parts in self._starting())
        if spec.rollout:
            bucket = max(spec.parallel.bucket_bytes, self._counter.whole(spec.roles["actor"]).largest_dense)
            # On its way to other devices, a bucket is copied once more.
            yield "sync", self._holding("actor").plus(activations=bucket * (2 if spec.engine_workers else 1))
            yield "generate", Parts(runtime=self._runtime) if spec.engine_workers else self._holding(None)
        for name, role in spec.roles.items():
            if name not in trained:
                yield (
                    f"forward {name}",
                    self._holding(role.base_of or name).plus(
                        activations=self._with_images(name, self._pass(name).forward())
                    ),
                )
        for name, state in trained.items():
            activations = self._pass(name).training(0 if spec.roles[name].adapter else state.largest)
            activations = self._with_images(name, activations, training=True)
            yield f"train {name}", self._holding(name, gradients=True).plus(activations=activations)
            yield f"update {name}", self._holding(name, gradients=True, optimizer=True)

    def host(self) -> int:
        states = self._states.values()
        parked = sum(state.optimizer for state in states) if self._parks else 0
        parked += sum(state.weights for state in states) if self._offload == "all" else 0
        resharded = sum(  # a reset into another layout goes by way of the host
            state.weights
            for name, state in self._states.items()
            if self._spec.roles[name].reset_every and self._layouts[name].sizes != self._spec.parallel.sizes
        )
        return _PROCESS + parked + resharded + _WRITING + CACHE_BYTES * len(self._frozen_towers)

    def _starting(self) -> Iterator[Parts]:
        """The roles are built in order, each on the device, beside what the earlier ones have left there."""
        earlier = Parts(runtime=self._runtime)
        for state in self._states.values():
            built = earlier.plus(weights=state.weights, gradients=state.gradients)
            # The loaded weights are copied into Megatron's buffer, and then the optimizer is made.
            yield built.plus(weights=state.gradients // 4 * self._counter.itemsize)
            yield built.plus(optimizer=state.optimizer)
            earlier = earlier.plus(
                weights=0 if self._offload == "all" else state.weights,
                optimizer=0 if self._parks else state.optimizer,
            )

    def _holding(self, used: str | None, gradients: bool = False, optimizer: bool = False) -> Parts:
        """The state on the device while one role works, and needs its gradients or optimizer or not."""
        resident = not self._parks or (gradients and self._spec.parallel.keep_optimizer)
        states = self._states.items()
        return Parts(
            weights=sum(state.weights for name, state in states if self._offload != "all" or name == used)
            + sum(self._frozen_towers.values()),
            gradients=sum(state.gradients for name, state in states if gradients and name == used),
            optimizer=sum(
                state.optimizer for name, state in states if resident or (optimizer and name == used)
            ),
            runtime=self._runtime,
        )

    def _with_images(self, name: str, activations: int, training: bool = False) -> int:
        """A tower works before and after the decoder does, so only the larger of the two counts."""
        role = self._spec.roles[name]
        if not role.vision or self._places[name].pp:
            return activations
        passes = training and role.vision.trained, bool(self._layouts[name].recompute)
        tower = self._counter.tower(role).activations(self._spec.context, self._counter.itemsize, *passes)
        return max(activations, tower)

    def _pass(self, name: str) -> Pass:
        spec, role = self._spec, self._spec.roles[name]
        tokens = max(spec.micro_tokens_on(gpu=True), spec.context + prefix_length(role.adapter))
        layout, stage = (
            (ParallelSettings(), 0)
            if role.head == "classifier"
            else (self._layouts[name], self._places[name].pp)
        )
        return Pass(self._counter.shape(role), layout, stage, tokens, self._counter.itemsize)
