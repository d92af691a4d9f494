"""A delivery to engines on workers of their own."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor

from models.families import experts_of
from models.files import adapters
from models.parallel.expert_transfer import ExpertTransfer
from models.parallel.regions import Bucket, Regions
from workers.cluster import process
from workers.rollout.base_model import BaseModel
from workers.spec import WorkerSpec
from workers.weight_link import WeightLink
from workers.weight_sync.colocated import actors_experts, is_dense

if TYPE_CHECKING:
    from workers.rollout.engine import Engine
    from workers.training.rank import TrainerRank


def join_links(store: dist.Store, spec: WorkerSpec, rank: int, size: int, timeout_s: float) -> None:
    """Make the groups for engines on other devices. Every worker calls this, after building its part.

    `link` joins the first trainer rank to all engines. The `expert link` joins one holder of each expert to
    the first engine, and a `relay` the like ranks of all engines. So the weights leave the trainers once.
    """
    if not spec.rollout or not spec.engine_workers:
        return
    held, actor, among_engines = process.held, spec.roles["actor"], rank - (size - spec.engine_workers)

    def link(name: str, own: int, members: int) -> WeightLink:
        return WeightLink(store, name, own, members, timeout_s)

    if rank == 0 or among_engines >= 0:
        held["link"] = link("link", 1 + among_engines if rank else 0, 1 + spec.engine_workers)
    if not _sends_experts(spec):
        if actor.adapter and among_engines >= 0:
            held["base"] = BaseModel(actor, held["engine"].dtype, held["link"].device)
        return
    holders, tp = spec.parallel.ep * spec.parallel.pp, spec.rollout.tp
    if among_engines >= 0:
        engine, place = divmod(among_engines, tp)
        if engine == 0:
            held["expert link"] = link("experts", holders + place, holders + tp)
        held["relay"] = link(f"relay {place}", engine, spec.engine_workers // tp)
    else:
        from megatron.core import parallel_state

        group = parallel_state.get_expert_tensor_model_pipeline_parallel_group()
        if 0 in dist.get_process_group_ranks(group):
            held["expert link"] = link("experts", group.rank(), holders + tp)


def _sends_experts(spec: WorkerSpec) -> bool:
    return bool(experts_of(spec.roles["actor"].config)) and not spec.roles["actor"].adapter


def send_or_receive(spec: WorkerSpec, version: int, is_first: bool) -> int:
    """One rank's part of a delivery. Returns the bytes that it has sent."""
    held, experts_apart = process.held, _sends_experts(spec) and not is_first
    with process.phase("sync"):
        if "trainer" not in held:
            held["engine"].sleep()
            held["engine"].load(_received(spec, held["engine"], experts_apart))
            held["engine"].wake(version)
            return 0
        links = [held[name] for name in ("link", "expert link") if name in held]
        before = sum(each.sent_bytes for each in links)
        with held["trainer"].colocation.held_by("actor"):
            _send(spec, held["trainer"], experts_apart)
        return sum(each.sent_bytes for each in links) - before


def _send(spec: WorkerSpec, trainer: "TrainerRank", experts_apart: bool) -> None:
    """First goes a list of the tensors that the first rank does not send."""
    link, to_engine = process.held.get("link"), process.held.get("expert link")
    experts = actors_experts(trainer) if experts_apart else None
    left_out: Any
    if spec.roles["actor"].adapter:
        left_out, buckets = trainer.frozen_names("actor"), trainer.whole_tensors("actor", adapters.is_trained)
    elif experts:
        left_out, buckets = experts.shapes, trainer.whole_tensors("actor", is_dense)
    else:
        left_out, buckets = [], trainer.whole_tensors("actor")
    if link:
        link.broadcast_json(left_out)
        link.send(buckets, trainer.bucket_bytes)
    for _ in buckets:  # the first rank needs this one's shards
        pass
    if experts and to_engine:
        kept = _regions_of_first_engine(to_engine, len(left_out), None)
        transfer = _transfer(spec, left_out, kept, to_engine.device)
        for _ in transfer.run(to_engine.rank, experts.tensors, to_engine.all_to_all):
            pass


def _received(spec: WorkerSpec, engine: "Engine", experts_apart: bool) -> Iterator[Bucket]:
    link = process.held["link"]
    left_out = link.broadcast_json(None)
    if spec.roles["actor"].adapter:
        trained = {name: tensor for bucket in link.receive() for name, tensor in bucket.items()}
        yield from process.held["base"].merged(left_out, trained, engine.regions)
        yield {name: tensor for name, tensor in trained.items() if not adapters.is_lora(name)}
        return
    yield from link.receive()
    if experts_apart:
        yield from _received_experts(spec, left_out, engine.regions)


def _received_experts(spec: WorkerSpec, shapes: Sequence[Any], regions: Regions | None) -> Iterator[Bucket]:
    """A rank of a later engine goes through the rounds of its like in the first, which passes them on."""
    relay, from_holders = process.held["relay"], process.held.get("expert link")
    kept, rank = relay.broadcast_json(
        from_holders and (_regions_of_first_engine(from_holders, len(shapes), regions), from_holders.rank)
    )

    def all_to_all(received: Tensor, *rest: Any) -> None:
        if from_holders:
            from_holders.all_to_all(received, *rest)
        relay.broadcast(received)

    yield from _transfer(spec, shapes, kept, relay.device).run(rank, {}, all_to_all)


def _regions_of_first_engine(link: WeightLink, holders: int, own: Regions | None) -> list[Regions | None]:
    return [link.broadcast_json(own, sender) for sender in range(holders, link.size)]


def _transfer(
    spec: WorkerSpec, shapes: Sequence[Any], kept: Sequence[Any], device: torch.device
) -> ExpertTransfer:
    """Over the expert link, in which the holders come before the engine's ranks."""
    dtype = getattr(torch, spec.dtype_on(torch.cuda.is_available()))
    held, all_kept = [*shapes, *(dict[str, Any]() for _ in kept)], [*(None for _ in shapes), *kept]
    return ExpertTransfer(held, all_kept, dtype, device, spec.parallel.bucket_bytes)
