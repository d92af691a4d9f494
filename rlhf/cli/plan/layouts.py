"""The layouts that a run may take, within what the user has given."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache, partial
from itertools import product
from math import lcm

from models.families import experts_of
from rlhf.config.schemas import PlanConfig
from workers.layout import engine_sizes, trainer_layouts
from workers.memory.state import ByteCounter
from workers.settings import SIZES, ParallelSettings
from workers.spec import Role, WorkerSpec

NODE_GPUS = 8
SHARED = "parallel"
_SPELLED_OUT = ("tp", "pp", "cp")  # even at 1
_CROWDING = 0.75  # of a GPU: with more of an engine's weights on each, the engine may span nodes


class Layouts:
    """For one run on so many workers. A section is `parallel`, or a role's own such as `critic.parallel`."""

    def __init__(
        self, spec: WorkerSpec, workers: int, capacity: int, counter: ByteCounter, config: PlanConfig | None
    ) -> None:
        """Without a `config`, all sizes are open."""
        assert spec.rollout
        self._rollout = spec.rollout
        if config is None:
            roles = {name: replace(x, layout=type(x.layout)()) for name, x in spec.roles.items()}
            spec = replace(spec, roles=roles)
        self._spec, self._trainers = spec, workers - spec.engine_workers
        self._roles: dict[str, list[Role]] = defaultdict(list)
        for role in spec.roles.values():
            self._roles[role.layout_key].append(role)
        self._given = {key: roles[0].layout.given for key, roles in self._roles.items()}
        if config:
            self._given[SHARED] = config.parallel.model_dump(include=config.parallel.model_fields_set)
        self._counter, self._possible = counter, cache(self._possible_for)
        self._with_experts = {key for key, roles in self._roles.items() if any(map(_has_experts, roles))}
        engine = config.rollout.tp if config and "tp" in config.rollout.model_fields_set else None
        self._engines = [x for x in engine_sizes(spec, spec.engine_workers or workers) if engine in (None, x)]
        self._node = max(NODE_GPUS, lcm(*(each.get("tp", 1) for each in self._given.values()), engine or 1))
        widest = max((tp for tp in self._engines if tp <= self._node), default=1)
        self._may_span = counter.whole(spec.roles["actor"], widest).weights > _CROWDING * capacity

    def shared(self) -> Iterator[WorkerSpec]:
        """Each layout under `parallel` with each engine. The other sections keep only what they are given."""
        apart = [key for key in self._roles if key != SHARED and self._given[key]]
        possible = {key: {_without_vpp(each) for each in self._suiting([key])} for key in apart}
        sharing = [key for key in self._roles if key not in apart]

        def suits(key: str, layout: ParallelSettings) -> bool:
            return _without_vpp(layout) in possible[key] and self._interleaves([key], layout)

        for layout, engine in product(self._suiting(sharing), self._engines):
            if all(suits(key, self._roles[key][0].layout.over(layout)) for key in apart):
                yield from self._on_a_node(replace(self._with_engine(engine), parallel=layout))

    def narrowest(self) -> list[WorkerSpec]:
        """Each section divided as little as it can be. Empty if one has no layout."""
        return self._each_least(lambda _, layout: layout.replica_size, min(self._engines, default=0))

    def thinnest(self) -> list[WorkerSpec]:
        """Each section with its least state on a GPU, whatever the nodes. If that is too much, all are."""

        def state(key: str, layout: ParallelSettings) -> float:
            return max(self._counter.least(role, layout, self._trainers) for role in self._roles[key])

        return self._each_least(state, max(self._engines, default=0))

    def moves(self) -> list[list[str]]:
        """The sections that may change their layout together: each alone, and all with the actor's model."""
        if len(self._roles) == 1:
            return []
        actor, alone = self._spec.roles["actor"].config, [[key] for key in self._roles]
        copies = (key for key, roles in self._roles.items() if key != SHARED and roles[0].config is actor)
        alike = [SHARED, *(key for key in copies if not self._given[key])]
        return [alike, *alone] if 1 < len(alike) < len(self._roles) else alone

    def neighbours(self, spec: WorkerSpec, moving: Sequence[str]) -> Iterator[WorkerSpec]:
        """`spec` with these sections under each other layout, and with each engine if the actor moves."""
        assert spec.rollout
        present = {role.layout_key: spec.layout_of(name) for name, role in spec.roles.items()}
        present = {key: self._spec.parallel.model_copy(update=_sizes(each)) for key, each in present.items()}
        if SHARED not in self._with_experts and "ep" not in self._given[SHARED]:
            present[SHARED] = present[SHARED].model_copy(update={"ep": 1})  # it was another section's
        engines = self._engines if SHARED in moving else [spec.rollout.tp]
        for layout, engine in product(self._suiting(moving), engines):
            yield from self._on_a_node(self._under(present | dict.fromkeys(moving, layout), engine))

    def _each_least(self, size: Callable[[str, ParallelSettings], float], engine: int) -> list[WorkerSpec]:
        layouts = {key: list(self._suiting([key])) for key in self._roles}
        if not (engine and all(layouts.values())):
            return []
        return [
            self._under({key: min(each, key=partial(size, key)) for key, each in layouts.items()}, engine)
        ]

    def _suiting(self, keys: Sequence[str]) -> Iterator[ParallelSettings]:
        """The layouts that these sections can share. The first section's given sizes hold."""
        given = self._given[keys[0]]
        for layout in self._possible(*keys):
            if all(getattr(layout, name) == given[name] for name in given.keys() & {"tp", "pp", "cp", "ep"}):
                layout = layout.model_copy(update={"vpp": given.get("vpp", 1)})
                if self._interleaves(keys, layout):
                    yield layout

    def _possible_for(self, *keys: str) -> list[ParallelSettings]:
        roles = [role for key in keys for role in self._roles[key]]
        return list(trainer_layouts(roles, self._spec.parallel, self._trainers))

    def _interleaves(self, keys: Sequence[str], layout: ParallelSettings) -> bool:
        roles = (role for key in keys for role in self._roles[key] if role.head != "classifier")
        return layout.vpp == 1 or all(
            1 < layout.pp <= x.config.num_hidden_layers // layout.vpp for x in roles
        )

    def _under(self, layouts: dict[str, ParallelSettings], engine: int) -> WorkerSpec:
        """A role gets sizes of its own only if it would not have them anyway."""
        roles, shared = dict(self._spec.roles), layouts[SHARED]
        for name, role in roles.items():
            inherited, sizes = _sizes(role.layout.over(shared)), _sizes(layouts[role.layout_key])
            if role.layout_key not in self._with_experts:
                inherited["ep"] = sizes["ep"] = 1
            if sizes != inherited:
                roles[name] = replace(role, layout=role.layout.model_copy(update=sizes))
        return replace(self._with_engine(engine), roles=roles, parallel=shared)

    def _with_engine(self, tp: int) -> WorkerSpec:
        return replace(self._spec, rollout=self._rollout.model_copy(update={"tp": tp}))

    def _on_a_node(self, spec: WorkerSpec) -> list[WorkerSpec]:
        """The spec, if its tensor-parallel groups fit on a node, or its engine may span several."""
        assert spec.rollout
        trainers, engine = lcm(*(spec.layout_of(name).tp for name in spec.roles)), spec.rollout.tp
        spans = self._may_span and trainers <= self._node and engine % trainers == 0
        return [spec] if spans or lcm(trainers, engine) <= self._node else []


def layout_keys(spec: WorkerSpec) -> dict[str, int]:
    """The keys that give `spec`'s layouts, with their values."""
    shared = _sizes(spec.parallel)
    keys = {f"{SHARED}.{name}": size for name, size in shared.items() if name in _SPELLED_OUT or size > 1}
    for role in (each for each in spec.roles.values() if each.layout.given):
        own, names = _sizes(role.layout.over(spec.parallel)), list(_SPELLED_OUT)
        if own["pp"] > 1 and own["vpp"] != shared["vpp"]:
            names.append("vpp")
        if _has_experts(role):
            names.append("ep")
        keys |= {f"{role.layout_key}.{name}": own[name] for name in names}
    return keys | ({"rollout.tp": spec.rollout.tp} if spec.rollout else {})


def _sizes(layout: ParallelSettings) -> dict[str, int]:
    return dict(zip(SIZES, layout.sizes, strict=True))


def _without_vpp(layout: ParallelSettings) -> tuple[int, ...]:
    return layout.tp, layout.pp, layout.cp, layout.ep


def _has_experts(role: Role) -> bool:
    return role.head != "classifier" and bool(experts_of(role.config))
