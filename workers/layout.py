"""Which layouts a set of models can run under."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import product

from models.errors import UserError
from models.families import blueprint_of, experts_of, is_ported, uncovered
from models.families.blueprint import Experts
from models.parallel.spans import split_heads
from models.sizes import sizes_by_layer, sizes_of
from workers.processes import Processes
from workers.settings import ClusterSettings, ParallelSettings
from workers.spec import Role, WorkerSpec


def count_workers(spec: WorkerSpec, settings: ClusterSettings) -> int:
    """How many workers a run gets, found and checked against its layouts without starting Ray."""
    workers = Processes([spec.layout_of(name) for name in spec.roles], spec.rollout).count(settings)
    check_layout(spec, workers)
    return workers


def check_layout(spec: WorkerSpec, workers: int) -> None:
    """Refuse a layout that cannot work, with those that can."""
    trainers, engines = workers - spec.engine_workers, spec.engine_workers or workers
    if trainers < 1:
        raise UserError(f"rollout.workers={engines} leaves none of the {workers} workers to train")
    for key, roles in roles_by_layout(spec).items():
        layout = roles[0].layout.over(spec.parallel)
        if reason := _obstacle(roles, layout, trainers, key):
            layouts = list(trainer_layouts(roles, layout, trainers))
            options = ", ".join(dict.fromkeys(f"{each.tp}/{each.pp}/{each.cp}" for each in layouts))
            if len(sizes := sorted({each.ep for each in layouts})) > 1:
                options += f", and {key}.ep {', '.join(map(str, sizes))}"
            which = "workers beside rollout.workers" if spec.engine_workers else "workers"
            rest = "" if key == "parallel" else " Those that are not set are parallel's."
            raise UserError(f"{reason}.\nWith {trainers} {which}, {key}.tp/pp/cp can be {options}.{rest}")
    _require_effect(spec)
    if spec.rollout and spec.rollout.tp not in (sizes := engine_sizes(spec, engines)):
        raise UserError(
            f"rollout.tp={spec.rollout.tp} must divide the workers ({engines}) and, for vLLM, the model's "
            f"heads and widths.\nIt can be {', '.join(map(str, sizes))}."
        )


def roles_by_layout(spec: WorkerSpec) -> dict[str, list[Role]]:
    """The roles under the section that gives their layout: their own if it sets a key, or else `parallel`."""
    sections = defaultdict(list)
    for role in spec.roles.values():
        sections[role.layout_key if role.layout.given else "parallel"].append(role)
    return sections


def trainer_layouts(
    roles: Sequence[Role], base: ParallelSettings, workers: int
) -> Iterator[ParallelSettings]:
    """`base` with all the sizes that suit these roles, without interleaving."""
    has_experts = any(map(_experts, roles))
    for tp, pp, cp in product(_divisors(workers), repeat=3):
        if workers % (tp * pp * cp):
            continue
        layout = base.model_copy(update={"tp": tp, "pp": pp, "cp": cp, "vpp": 1, "ep": 1})
        if not _obstacle(roles, layout, workers):
            divided = (
                layout.model_copy(update={"ep": ep}) for ep in _divisors(workers // pp)[1:] if has_experts
            )
            yield layout
            yield from (each for each in divided if not _expert_obstacle(roles, each, workers))


def engine_sizes(spec: WorkerSpec, workers: int) -> list[int]:
    assert spec.rollout
    config = spec.roles["actor"].config
    sizes, family, experts = sizes_of(config), blueprint_of(config), experts_of(config)
    kv_heads = {each.kv_heads for each in sizes_by_layer(config)}
    widths = [sizes.heads, -(-config.vocab_size // 64) * 64]  # as vLLM pads it
    if not experts or len(experts.layers) < config.num_hidden_layers:
        widths.append(sizes.mlp_width)
    if experts:
        widths += [
            experts.shared_width,
            0 if spec.rollout.engine.get("enable_expert_parallel") else experts.width,
        ]
    if family and family.recurrence:
        widths.append(family.recurrence.key_heads)
    return [
        tp
        for tp in _divisors(workers)
        if all(width % tp == 0 for width in widths) and all(max(tp, x) % min(tp, x) == 0 for x in kv_heads)
    ]


def _obstacle(
    roles: Sequence[Role], layout: ParallelSettings, workers: int, key: str = "parallel"
) -> str | None:
    """Why these roles cannot run under the layout that `key` names, or `None` if they can."""
    if workers % layout.replica_size:
        return f"{key}.tp x pp x cp is {layout.replica_size}, which must divide the workers ({workers})"
    if layout.vpp > 1 and layout.pp == 1:
        return f"{key}.vpp interleaves pipeline stages, so it needs {key}.pp of 2 or more"
    for role in roles:
        if role.head == "classifier":
            continue
        if not is_ported(role.config) and layout.pp * layout.cp > 1:
            option = f" for its options ({reason})" if (reason := uncovered(role.config)) else ""
            return (
                f"{role.key} is of the type {role.config.model_type}, which has no port{option}. Automatic "
                f"tensor parallelism cannot pipeline it or split tokens, so {key}.pp and {key}.cp "
                "must be 1"
            )
        heads, layers = sizes_of(role.config).heads, role.config.num_hidden_layers
        if layout.pp * layout.vpp > layers:
            return f"{key}.pp x vpp is {layout.pp * layout.vpp}, but {role.key} has only {layers} layers"
        if role.vision and (deep := role.vision.deepstack_layers) > -(-layers // (layout.pp * layout.vpp)):
            return f"{key}.pp x vpp is too large: with images, {role.key}'s first stage needs {deep} layers"
        if layout.tp > heads:
            return f"{key}.tp is {layout.tp}, but {role.key} has only {heads} attention heads"
        kv_heads = {each.kv_heads for each in sizes_by_layer(role.config)}
        fewest = min(len(queries) for own in kv_heads for queries, _ in split_heads(heads, own, layout.tp))
        if layout.cp > fewest:
            return f"{key}.cp is {layout.cp}, but a TP rank has only {fewest} heads of {role.key}"
        family = blueprint_of(role.config)
        if family and family.recurrence and layout.tp * layout.cp > (keys := family.recurrence.key_heads):
            return f"{key}.tp x cp is too large: {role.key} has only {keys} linear key heads"
    return _expert_obstacle(roles, layout, workers, key)


def _expert_obstacle(
    roles: Sequence[Role], layout: ParallelSettings, workers: int, key: str = "parallel"
) -> str | None:
    if (stage := workers // layout.pp) % layout.ep:
        return f"{key}.ep is {layout.ep}, which must divide the workers of a pipeline stage ({stage})"
    for role in roles if layout.ep > 1 else ():
        if (experts := _experts(role)) and layout.ep > experts.count:
            return f"{key}.ep is {layout.ep}, but {role.key} has only {experts.count} experts"
    return None


def _require_effect(spec: WorkerSpec) -> None:
    """Refuse an `ep` or a `sequence` that none of the roles which take it can use."""

    def takers(name: str) -> dict[str, list[Role]]:
        roles = defaultdict(list)
        for role in spec.roles.values():
            roles[role.layout_key if name in role.layout.given else "parallel"].append(role)
        return roles

    for key, roles in takers("ep").items():
        if roles[0].layout.over(spec.parallel).ep > 1 and not any(map(_experts, roles)):
            raise UserError(f"{key}.ep would have no effect: no model under it is a mixture of experts")
    for key, roles in takers("sequence").items():
        layout = roles[0].layout.over(spec.parallel)
        asked = layout.sequence and "sequence" in layout.model_fields_set and layout.tp > 1
        if asked and not any(role.head != "classifier" and is_ported(role.config) for role in roles):
            raise UserError(f"{key}.sequence would have no effect: the model has no port. Set it to false.")


def _experts(role: Role) -> Experts | None:
    return None if role.head == "classifier" else experts_of(role.config)


def _divisors(number: int) -> list[int]:
    return [divisor for divisor in range(1, number + 1) if number % divisor == 0]
