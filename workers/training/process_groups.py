"""Megatron's process groups: one set for each distinct layout, of which one is current at a time.

megatron-core 0.21 keeps its groups in the globals of `parallel_state`, and no other module copies those. So a
set is their values. All ranks take the roles in one order, and therefore agree on which set is current.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from copy import copy
from math import ceil
from typing import Any

import torch
from megatron.core import parallel_state

from models.families import experts_of
from workers.cluster.process import join_world
from workers.cpu import megatron as cpu_shims
from workers.settings import ParallelSettings
from workers.spec import WorkerSpec
from workers.training.communicators import connect_groups

_GLOBALS = [
    name
    for name in vars(parallel_state)
    if re.fullmatch(r"_[A-Z_]+", name) and name != "_MODEL_PARALLEL_TEARDOWN_CALLBACKS"
]


class _Sets:
    """Of this process, as Megatron's globals are."""

    def __init__(self, timeout_s: float) -> None:
        self.unset, self.timeout_s = _current(), timeout_s
        self.by_sizes: dict[tuple[int, ...], dict[str, Any]] = {}

    def make(self, layout: ParallelSettings) -> None:
        """The new set is left current."""
        vars(parallel_state).update({name: copy(value) for name, value in self.unset.items()})
        parallel_state.initialize_model_parallel(
            layout.tp,
            layout.pp,
            layout.vpp if layout.vpp > 1 else None,
            context_parallel_size=layout.cp,
            expert_model_parallel_size=layout.ep,
            expert_tensor_parallel_size=1,
            distributed_timeout_minutes=ceil(self.timeout_s / 60),
        )
        self.by_sizes[layout.sizes] = _current()


_sets: _Sets


def join_groups(store: Any, rank: int, size: int, layout: ParallelSettings, timeout_s: float) -> None:
    """Join the trainers, and make the actor's groups, which are current outside `groups_of`."""
    global _sets
    cpu_shims.install()
    # On Hopper and later torch 2.11 prefers cuDNN's attention, which plans anew for every shape.
    torch.backends.cuda.enable_cudnn_sdp(False)
    join_world(store, rank, size, timeout_s)
    _sets = _Sets(timeout_s)
    _sets.make(layout)


def add_groups(spec: WorkerSpec) -> None:
    """Make and connect the groups of those roles' layouts that have none yet. Every rank must call it."""
    layouts = {name: spec.layout_of(name) for name in spec.roles}
    with_experts = {each.sizes for name, each in layouts.items() if experts_of(spec.roles[name].config)}
    for layout in layouts.values():
        if layout.sizes not in _sets.by_sizes:
            with _restoring():
                _sets.make(layout)
                connect_groups(with_experts=layout.sizes in with_experts)


@contextmanager
def groups_of(layout: ParallelSettings) -> Iterator[None]:
    """Within the block, Megatron's groups are this layout's."""
    with _restoring():
        vars(parallel_state).update(_sets.by_sizes[layout.sizes])
        yield


@contextmanager
def _restoring() -> Iterator[None]:
    before = _current()
    try:
        yield
    finally:
        vars(parallel_state).update(before)


def _current() -> dict[str, Any]:
    return {name: vars(parallel_state)[name] for name in _GLOBALS}
