"""The exact bytes of a role's weights, gradients and optimizer on one rank."""

from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from megatron.core.distributed import DistributedDataParallelConfig
from megatron.core.optimizer.distrib_optimizer import DistributedOptimizer
from torch import nn

from models.parallel.grouped import is_of_experts, of_experts
from models.parallel.shards import holds_layer_matrices
from workers.memory.activations import Shape
from workers.memory.rank_parameters import parameters_of
from workers.memory.tower import TowerShape
from workers.settings import ParallelSettings
from workers.spec import Role

_FLOAT32 = 4


class Place(NamedTuple):
    tp: int = 0
    pp: int = 0
    dp: int = 0  # among the data- and context-parallel ranks, which share the optimizer
    ep: int = 0
    expert_dp: int = 0  # among the ranks that hold the same experts


@dataclass(frozen=True)
class State:
    weights: int
    gradients: int
    optimizer: int
    largest: int  # of one parameter
    largest_dense: int  # of one that is no stack of experts
    parameters: int  # numbers, without the buffers' padding
    of_experts: int  # those of them that expert parallelism divides
    trained: int  # numbers that this rank updates


class ByteCounter:
    """Remembers what it has built and counted, since a plan asks about many layouts."""

    def __init__(self, itemsize: int) -> None:
        self.itemsize = itemsize
        self._built: dict[Any, list[list[nn.Parameter]]] = {}
        self._counted: dict[Any, State] = {}
        # By a config's id and a head. The role is kept, so that no other config can take that id.
        self._shapes: dict[tuple[int, str], tuple[Role, Shape]] = {}
        self._towers: dict[Path, TowerShape] = {}

    def shape(self, role: Role) -> Shape:
        if (key := (id(role.config), role.head)) not in self._shapes:
            self._shapes[key] = role, Shape.of(role)
        return self._shapes[key][1]

    def tower(self, role: Role) -> TowerShape:
        assert role.vision
        if role.folder not in self._towers:
            self._towers[role.folder] = TowerShape.of(role.vision)
        return self._towers[role.folder]

    def state(self, role: Role, layout: ParallelSettings, workers: int, place: Place) -> State:
        if role.head == "classifier":
            layout, place = ParallelSettings(), Place()
        own_tower = bool(role.vision and role.vision.trained)
        model = (self.shape(role), role.adapter, own_tower, layout.tp, layout.pp, layout.vpp, *place[:2])
        experts = self.shape(role).experts
        ep = min(layout.ep, experts.count) if experts else 1
        # By whether they are experts': how many ranks share these parameters' optimizer, and which this is.
        sharing = {
            False: (workers // (layout.tp * layout.pp), place.dp),
            True: (workers // (ep * layout.pp), place.expert_dp),
        }
        held = len(range(place.ep, experts.count, ep)) if experts else 0
        optimizer = role.optimizer and role.optimizer.optimizer
        if (key := (model, optimizer, *sharing.values(), held, layout.bucket_mb)) not in self._counted:
            if model not in self._built:
                self._built[model] = parameters_of(role, layout, place.tp, place.pp)
            chunks = [
                [_times(held, x) if is_of_experts(x) else x for x in chunk] for chunk in self._built[model]
            ]
            # As `Trainer` and Megatron's DDP decide it.
            bucket = (
                max(1, layout.bucket_bytes // _FLOAT32) if sharing[False][0] > 1 and not place.pp else None
            )
            self._counted[key] = self._count(
                chunks, sharing if role.optimizer else {}, bucket, optimizer == "muon"
            )
        return self._counted[key]

    def whole(self, role: Role, tp: int = 1) -> State:
        """Without pipelining or data parallelism. As in an engine, `tp` divides the experts too."""
        return self.state(role, _only_tp(tp), tp, Place())

    def least(self, role: Role, layout: ParallelSettings, workers: int) -> float:
        """No more than the bytes of the role's state on its fullest rank, without building that rank."""
        whole = self.whole(role)
        experts = whole.of_experts / whole.parameters
        ep = layout.ep if self.shape(role).ported else workers
        share = ((1 - experts) / layout.tp + experts / ep) / layout.pp
        return (whole.weights + whole.gradients) * share + whole.optimizer / workers

    def active(self, role: Role) -> int:
        """The parameters that one token passes through."""
        whole, experts = self.whole(replace(role, vision=None)), self.shape(role).experts
        idle = whole.of_experts // experts.count * (experts.count - experts.chosen) if experts else 0
        return whole.parameters - idle

    def flops(self, role: Role) -> int:
        """For each token of a step: a forward pass, and for a trained role a backward pass."""
        return (6 if role.optimizer else 2) * self.active(role)

    def _count(
        self,
        chunks: list[list[nn.Parameter]],
        sharing: dict[bool, tuple[int, int]],
        bucket: int | None,
        muon: bool,
    ) -> State:
        everything = [each for chunk in chunks for each in chunk]
        frozen = [each.numel() for each in everything if not (sharing and each.requires_grad)]
        buffers, shards = [], []
        for chunk in chunks if sharing else ():
            trained = [each for each in chunk if each.requires_grad]
            reduction = DistributedDataParallelConfig(grad_reduce_in_fp32=True)
            for kind, buffer in DistributedOptimizer.compute_full_param_layout(
                trained, bucket, sharing[False][0], reduction, sharing[True][0]
            ).layouts.items():
                buffers.append(buffer.bucket_indices[-1][1])
                shards += _shards(buffer, *sharing[kind.is_expert_parallel])
        trained_here = sum(size for _, size in shards)
        by_muon = sum(size for x, size in shards if muon and (is_of_experts(x) or holds_layer_matrices(x)))
        # Adam's two moments or Muon's one, and a master unless the weights are one.
        copies = 2 if self.itemsize == _FLOAT32 else 3
        return State(
            weights=self.itemsize * sum(frozen + buffers),
            gradients=_FLOAT32 * sum(buffers),
            optimizer=_FLOAT32 * (copies * trained_here - by_muon),
            largest=self.itemsize * max(each.numel() for each in everything),
            largest_dense=self.itemsize * max(each.numel() for each in everything if not is_of_experts(each)),
            parameters=sum(each.numel() for each in everything),
            of_experts=sum(each.numel() for each in everything if is_of_experts(each)),
            trained=trained_here,
        )


@cache
def _only_tp(tp: int) -> ParallelSettings:
    return ParallelSettings(tp=tp, ep=tp)


def _times(count: int, expert: nn.Parameter) -> nn.Parameter:
    return of_experts(
        nn.Parameter(expert.new_empty(count * len(expert), expert.shape[1]), expert.requires_grad)
    )


def _shards(buffer: Any, sharers: int, rank: int) -> list[tuple[nn.Parameter, int]]:
    """Each bucket is cut into equal runs. These are the parameters' parts within this rank's."""
    sizes = []
    for parameter, (start, stop, bucket) in buffer.param_index_map.items():
        first, last = buffer.bucket_indices[bucket]
        low, high = (first + (last - first) // sharers * edge for edge in (rank, rank + 1))
        sizes.append((parameter, min(stop, high) - max(start, low)))
    return [(parameter, size) for parameter, size in sizes if size > 0]
