"""Which layouts a set of models can run under."""

from collections.abc import Iterator
from itertools import product

from models.errors import UserError
from models.families import blueprint_of, experts_of, is_ported, uncovered
from models.parallel.spans import split_heads
from models.sizes import sizes_of
from workers.processes import Processes
from workers.settings import ClusterSettings, ParallelSettings
from workers.spec import WorkerSpec


def count_workers(spec: WorkerSpec, settings: ClusterSettings) -> int:
    """How many workers a run gets, found and checked against its layout without starting Ray."""
    workers = Processes(spec.parallel, spec.rollout).count(settings)
    check_layout(spec, workers)
    return workers


def check_layout(spec: WorkerSpec, workers: int) -> None:
    """Refuse a layout that cannot work, with those that can."""
    trainers, engines = workers - spec.engine_workers, spec.engine_workers or workers
    if trainers < 1:
        raise UserError(f"rollout.workers={engines} leaves none of the {workers} workers to train")
    if reason := _obstacle(spec, spec.parallel, trainers):
        layouts = list(trainer_layouts(spec, trainers))
        options = ", ".join(dict.fromkeys(f"{each.tp}/{each.pp}/{each.cp}" for each in layouts))
        if len(sizes := sorted({each.ep for each in layouts})) > 1:
            options += f", and parallel.ep {', '.join(map(str, sizes))}"
        which = "workers beside rollout.workers" if spec.engine_workers else "workers"
        raise UserError(f"{reason}.\nWith {trainers} {which}, parallel.tp/pp/cp can be {options}.")
    asked = spec.parallel.sequence and "sequence" in spec.parallel.model_fields_set and spec.parallel.tp > 1
    if asked and not any(
        role.head != "classifier" and is_ported(role.config) for role in spec.roles.values()
    ):
        raise UserError("parallel.sequence would have no effect: the model has no port. Set it to false.")
    if spec.rollout and spec.rollout.tp not in (sizes := engine_sizes(spec, engines)):
        raise UserError(
            f"rollout.tp={spec.rollout.tp} must divide the workers ({engines}) and, for vLLM, the model's "
            f"heads and widths.\nIt can be {', '.join(map(str, sizes))}."
        )


def trainer_layouts(spec: WorkerSpec, workers: int) -> Iterator[ParallelSettings]:
    has_experts = any(role.head != "classifier" and experts_of(role.config) for role in spec.roles.values())
    for tp, pp, cp in product(_divisors(workers), repeat=3):
        layout = spec.parallel.model_copy(update={"tp": tp, "pp": pp, "cp": cp, "vpp": 1, "ep": 1})
        if not _obstacle(spec, layout, workers):
            divided = (
                layout.model_copy(update={"ep": ep}) for ep in _divisors(workers // pp)[1:] if has_experts
            )
            yield layout
            yield from (each for each in divided if not _expert_obstacle(spec, each, workers))


def engine_sizes(spec: WorkerSpec, workers: int) -> list[int]:
    assert spec.rollout
    config = spec.roles["actor"].config
    sizes, family, experts = sizes_of(config), blueprint_of(config), experts_of(config)
    kv_heads = sizes.kv_heads
    widths = [sizes.heads, -(-config.vocab_size // 64) * 64]  # as vLLM pads it
    if not experts or len(experts.layers) < config.num_hidden_layers:
        widths.append(sizes.mlp_width)
    if experts:
        widths += [
            experts.shared_width,
            0 if spec.rollout.engine.get("enable_expert_parallel") else experts.width,
        ]
    if family and family.delta_net:
        widths.append(family.delta_net.key_heads)
    return [
        tp
        for tp in _divisors(workers)
        if all(width % tp == 0 for width in widths) and max(tp, kv_heads) % min(tp, kv_heads) == 0
    ]


def _obstacle(spec: WorkerSpec, layout: ParallelSettings, workers: int) -> str | None:
    """Why the trainers cannot run under this layout, or `None` if they can."""
    if workers % layout.replica_size:
        return f"parallel.tp x pp x cp is {layout.replica_size}, which must divide the workers ({workers})"
    if layout.vpp > 1 and layout.pp == 1:
        return "parallel.vpp interleaves pipeline stages, so it needs parallel.pp of 2 or more"
    for role in spec.roles.values():
        if role.head == "classifier":
            continue
        if not is_ported(role.config) and layout.pp * layout.cp > 1:
            option = f" for its options ({reason})" if (reason := uncovered(role.config)) else ""
            return (
                f"{role.key} is of the type {role.config.model_type}, which has no port{option}. Automatic "
                "tensor parallelism cannot pipeline it or split tokens, so parallel.pp and parallel.cp "
                "must be 1"
            )
        heads, layers = role.config.num_attention_heads, role.config.num_hidden_layers
        if layout.pp * layout.vpp > layers:
            return f"parallel.pp x vpp is {layout.pp * layout.vpp}, but {role.key} has only {layers} layers"
        if layout.tp > heads:
            return f"parallel.tp is {layout.tp}, but {role.key} has only {heads} attention heads"
        fewest = min(
            len(queries) for queries, _ in split_heads(heads, sizes_of(role.config).kv_heads, layout.tp)
        )
        if layout.cp > fewest:
            return f"parallel.cp is {layout.cp}, but a TP rank has only {fewest} heads of {role.key}"
        family = blueprint_of(role.config)
        if family and family.delta_net and layout.tp * layout.cp > (keys := family.delta_net.key_heads):
            return f"parallel.tp x cp is too large: {role.key} has only {keys} linear key heads"
    return _expert_obstacle(spec, layout, workers)


def _expert_obstacle(spec: WorkerSpec, layout: ParallelSettings, workers: int) -> str | None:
    if layout.ep == 1:
        return None
    mixtures = {
        role.key: experts_of(role.config) for role in spec.roles.values() if role.head != "classifier"
    }
    if not any(mixtures.values()):
        return "parallel.ep would have no effect: no model is a ported mixture of experts"
    if (stage := workers // layout.pp) % layout.ep:
        return f"parallel.ep is {layout.ep}, which must divide the workers of a pipeline stage ({stage})"
    for key, experts in mixtures.items():
        if experts and layout.ep > experts.count:
            return f"parallel.ep is {layout.ep}, but {key} has only {experts.count} experts"
    return None


def _divisors(number: int) -> list[int]:
    return [divisor for divisor in range(1, number + 1) if number % divisor == 0]
