"""Which ranks share a host."""

import socket
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import batched, islice
from math import lcm
from typing import Any

import ray
from ray._private.state import available_resources_per_node, total_resources_per_node

from models.errors import UserError
from workers.cluster.connection import Cluster
from workers.settings import ParallelSettings

_GRANT_S = 5  # even free resources take a moment to be granted


@dataclass(frozen=True)
class Block:
    """Consecutive ranks of one kind: all the trainers, or all the engines on workers of their own."""

    ranks: int
    tp: int = 1  # so many neighbours share a host, unless the hosts are too small
    wider: tuple[int, ...] = ()  # larger groups, the largest first, which share one where there is room

    def bundle_size(self, free: Sequence[int], total: Sequence[int]) -> int:
        """How many neighbours to place together, on hosts with so many free and total devices."""

        def fits(size: int, hosts: Sequence[int]) -> bool:
            return sum(devices // size for devices in hosts) * size >= self.ranks

        for size in self.wider:
            if fits(size, free):
                return size
        parts = [size for size in range(self.tp, 0, -1) if self.tp % size == 0]
        # Where nothing fits, an autoscaler may yet add hosts like the largest.
        on_largest = next(size for size in parts if size <= (max(total, default=0) or self.tp))
        return next((size for size in parts if fits(size, total)), on_largest)


@dataclass(frozen=True, order=True)
class Seat:
    """Where a rank runs. As text it names the host."""

    node: str  # Ray's id
    gpus: tuple[int, ...]
    name: str
    address: str

    def __str__(self) -> str:
        return f"{self.name} ({self.address})"

    @staticmethod
    def here() -> "Seat":
        gpus = tuple(int(gpu) for gpu in ray.get_gpu_ids() if str(gpu).isdigit())  # a UUID has no order
        node = ray.get_runtime_context().get_node_id()
        return Seat(node, gpus, socket.gethostname(), ray.util.get_node_ip_address())


def blocks_for(
    layouts: Sequence[ParallelSettings], workers: int, engine_workers: int, engine_tp: int
) -> list[Block]:
    """For all roles' layouts. Megatron gives consecutive ranks to a group of tp x cp, and to one of ep."""
    tp = lcm(*(each.tp for each in layouts), 1 if engine_workers else engine_tp)
    with_cp = lcm(tp, *(each.tp * each.cp for each in layouts))
    wider = tuple(size for size in (lcm(with_cp, *(each.ep for each in layouts)), with_cp) if size > tp)
    trainers = Block(workers - engine_workers, tp, wider)
    return [trainers, Block(engine_workers, engine_tp)] if engine_workers else [trainers]


def bundle_sizes(blocks: Sequence[Block], free: Sequence[int], total: Sequence[int]) -> list[int]:
    """For each block. It leaves the next what is left when the largest hosts have been filled first."""
    sizes = []
    for block in blocks:
        sizes.append(size := block.bundle_size(free, total))
        free, total = (_left(hosts, size, block.ranks // size) for hosts in (free, total))
    return sizes


def _left(hosts: Sequence[int], size: int, bundles: int) -> list[int]:
    left = []
    for devices in sorted(hosts, reverse=True):
        bundles -= (taken := min(bundles, devices // size))
        left.append(devices - taken * size)
    return left


def reserve(cluster: Cluster, blocks: Sequence[Block]) -> tuple[Any, list[int]]:
    """A placement group, and the index of each rank's bundle in it."""
    kinds = ("CPU", "GPU") if cluster.on_gpus else ("CPU",)

    def devices(nodes: Iterable[dict[str, float]]) -> list[int]:
        return [int(min(node.get(kind, 0) for kind in kinds)) for node in nodes]

    free, total = (
        devices(each().values()) for each in (available_resources_per_node, total_resources_per_node)
    )
    sizes = bundle_sizes(blocks, free, total)
    bundles = [size for block, size in zip(blocks, sizes, strict=True) for _ in range(block.ranks // size)]
    group = ray.util.placement_group([dict.fromkeys(kinds, size) for size in bundles], strategy="PACK")
    if not group.wait(max(cluster.settings.wait_s, _GRANT_S)):
        ray.util.remove_placement_group(group)
        raise UserError(_shortage(cluster, kinds, max(bundles)))
    return group, [index for index, size in enumerate(bundles) for _ in range(size)]


def in_order(seats: Sequence[Seat], blocks: Sequence[Block]) -> list[int]:
    """The seats' indices, with each block's sorted by host and by GPU, since near GPUs share their links."""
    order: list[int] = []
    for block in blocks:
        order += sorted(range(len(order), len(order) + block.ranks), key=seats.__getitem__)
    return order


def spans_hosts(seats: Sequence[Seat], blocks: Sequence[Block]) -> bool:
    """Whether any block has a tensor-parallel group on several hosts."""
    nodes = (seat.node for seat in seats)
    groups = (group for block in blocks for group in batched(islice(nodes, block.ranks), block.tp))
    return any(len(set(group)) > 1 for group in groups)


def _shortage(cluster: Cluster, kinds: Sequence[str], together: int) -> str:
    free, total = ray.available_resources(), ray.cluster_resources()
    amounts = "; ".join(
        f"{kind}s: {cluster.workers} needed, {free.get(kind, 0):g} free of {total.get(kind, 0):g}"
        for kind in kinds
    )
    grouping = (
        f" They are needed {together} to a node, for the models' parallel.tp and rollout.tp."
        if together > 1
        else ""
    )
    return (
        f"The cluster cannot place {cluster.workers} workers ({amounts}).{grouping}\n"
        f"Lower cluster.workers, or raise cluster.wait_s (now {cluster.settings.wait_s:g}) to wait for more."
    )
