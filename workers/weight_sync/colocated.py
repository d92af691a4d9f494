"""A delivery to engines that share the trainers' devices."""

from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING, Any

import torch.distributed as dist

from models.files import adapters
from models.files.weights import is_expert
from models.parallel.expert_transfer import ExpertTransfer
from models.parallel.regions import Bucket

if TYPE_CHECKING:
    from models.parallel.gather import HeldExperts
    from workers.rollout.engine import Engine
    from workers.training.rank import TrainerRank


def load_engine(trainer: "TrainerRank", engine: "Engine", version: int) -> None:
    """One rank's part of a delivery on a shared device. Every rank must call it."""
    if engine.version == version:
        return
    with trainer.colocation.held_by("actor"):
        trainer.colocation.make_room_for_engine(keep="actor")
        engine.load(_for_own_engine(trainer, engine))
    trainer.colocation.make_room_for_engine()
    engine.wake(version)


def _for_own_engine(trainer: "TrainerRank", engine: "Engine") -> Iterator[Bucket]:
    experts = None if engine.regions is None else actors_experts(trainer)
    if experts is None or experts.group.size() == 1:
        yield from trainer.whole_tensors("actor")
        return
    yield from trainer.whole_tensors("actor", is_dense)
    kept: list[Any] = [None] * experts.group.size()
    dist.all_gather_object(kept, engine.regions, experts.group)
    transfer = ExpertTransfer(
        experts.shapes, kept, engine.dtype, trainer.colocation.device, trainer.bucket_bytes
    )
    all_to_all = partial(dist.all_to_all_single, group=experts.group)
    yield from transfer.run(experts.group.rank(), experts.tensors, all_to_all)


def actors_experts(trainer: "TrainerRank") -> "HeldExperts | None":
    """`None` for a dense model. All ranks that share the experts must call it."""
    from models.parallel.gather import held_experts  # and with it Megatron

    stages = trainer.models["actor"].stages
    return held_experts(stages, lambda name: not adapters.is_lora(name)) if stages[0].has_experts else None


def is_dense(name: str) -> bool:
    return not adapters.is_lora(name) and not is_expert(name)
