"""The actor's weights on their way from the trainer ranks to the engines, under version numbers."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.distributed import PrefixStore, Store
from transformers import AutoModelForCausalLM

from models.automatic.meta_model import meta_model, open_for
from models.families import is_ported, is_transposed
from models.files import adapters
from models.files.language_model import language_weights
from models.files.weights import stored_tensor
from workers.cluster import process
from workers.cluster.actors import Actors
from workers.spec import Role, WorkerSpec
from workers.weight_link import WeightLink

if TYPE_CHECKING:
    from workers.rollout.engine import Engine
    from workers.training.rank import TrainerRank


class WeightSync:
    def __init__(self, actors: Actors, spec: WorkerSpec) -> None:
        self._actors, self._spec = actors, spec
        self.version = 0
        self.sent_bytes = 0  # to engines on other devices, in the latest delivery
        self._delivered: int | None = None  # to those; engines that share a device lose theirs to any call

    def publish(self, version: int) -> None:
        """Give the actor's present weights this number. Whatever changes them must be followed by this.

        Nothing is sent yet. An engine that shares the trainers' device would lose the weights again to a
        checkpoint or an export.
        """
        self.version = version

    def deliver(self) -> None:
        """Load the published weights into the engines, unless they already have this version."""
        actors, spec = self._actors, self._spec
        if not spec.engine_workers:
            actors.start(_load_own_engine, [(self.version,)] * actors.size, "sync").result()
        elif self._delivered != self.version:
            arguments = [(spec.roles["actor"], spec.parallel.bucket_bytes, self.version)] * actors.size
            self.sent_bytes = actors.start(_send_or_receive, arguments, "sync").result()[0]
            self._delivered = self.version


def join_links(store: Store, spec: WorkerSpec, rank: int, size: int, timeout_s: float) -> None:
    """Every worker calls this once, after it has built its trainer or engine."""
    trainers = size - spec.engine_workers
    if spec.engine_workers and (rank == 0 or rank >= trainers):
        own = max(0, 1 + rank - trainers) if rank else 0
        process.held["link"] = WeightLink(PrefixStore("link", store), own, 1 + spec.engine_workers, timeout_s)


def load_engine(trainer: "TrainerRank", engine: "Engine", version: int) -> None:
    """One rank's part of a delivery on a shared device. Every rank must call it."""
    if engine.version == version:
        return
    with trainer.colocation.held_by("actor"):
        trainer.colocation.make_room_for_engine(keep="actor")
        engine.load(trainer.whole_tensors("actor"))
    trainer.colocation.make_room_for_engine()
    engine.wake(version)


def _load_own_engine(version: int) -> None:
    with process.phase("sync"):
        load_engine(process.held["trainer"], process.held["engine"], version)


def _send_or_receive(actor: Role, bucket_bytes: int, version: int) -> int:
    """One rank's part of a delivery to other devices. Returns the bytes that it has sent."""
    held = process.held
    with process.phase("sync"):
        if "trainer" in held:
            return _send(held["trainer"], held.get("link"), actor, bucket_bytes)
        engine, link = held["engine"], held["link"]
        engine.sleep()
        engine.load(_merged_with_base(link, actor, engine.dtype) if actor.adapter else link.receive())
        engine.wake(version)
        return 0


def _send(trainer: "TrainerRank", link: WeightLink | None, actor: Role, bucket_bytes: int) -> int:
    """Only the first rank has the link."""
    with trainer.colocation.held_by("actor"):
        buckets = _adapter_only(trainer) if actor.adapter else trainer.whole_tensors("actor")
        if link:
            return link.send(buckets, bucket_bytes)
        for _ in buckets:  # the first rank needs this one's shards
            pass
        return 0


def _adapter_only(trainer: "TrainerRank") -> Iterator[dict[str, Tensor]]:
    """The trained tensors, and an empty one under the name of each frozen tensor."""
    yield dict.fromkeys(trainer.frozen_names("actor"), torch.empty(0, device=trainer.colocation.device))
    yield from trainer.whole_tensors("actor", adapters.is_trained)


def _merged_with_base(link: WeightLink, actor: Role, dtype: torch.dtype) -> Iterator[dict[str, Tensor]]:
    """The whole model, from what `_adapter_only` sends and from the model's own files."""
    folder = actor.local_folder()
    received = {name: tensor for bucket in link.receive() for name, tensor in bucket.items()}
    trained = {name: tensor for name, tensor in received.items() if adapters.is_trained(name)}
    frozen = [name for name in received if name not in trained]
    if is_ported(actor.config):
        stored = language_weights(folder)
    else:
        stored = open_for(meta_model(AutoModelForCausalLM, actor.config), folder)
    base = ((name, stored_tensor(stored, name, folder)[(slice(None),)].to(link.device)) for name in frozen)
    assert actor.adapter
    config = adapters.peft_config(actor.adapter, is_transposed(actor.config))
    return ({name: tensor} for name, tensor in adapters.merged(base, trained, config, dtype))
