"""Process groups for the weights' way to engines on other devices, by NCCL or Gloo."""

import json
from collections.abc import Iterable, Iterator
from datetime import timedelta
from math import prod
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from models.parallel.buckets import names_by_bucket


class WeightLink:
    """A process group of its own. In a broadcast its rank 0 sends, and all others receive."""

    def __init__(self, store: dist.Store, name: str, rank: int, size: int, timeout_s: float) -> None:
        self.device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        kind: Any = dist.ProcessGroupNCCL if torch.cuda.is_available() else dist.ProcessGroupGloo
        self._group = kind(dist.PrefixStore(name, store), rank, size, timedelta(seconds=timeout_s))
        self.name, self.rank, self.size = name, rank, size
        self.sent_bytes = 0  # of tensors, by this rank
        self.broadcast_json(None)  # NCCL takes its memory at the first collective

    def send(self, buckets: Iterable[dict[str, Tensor]], bucket_bytes: int) -> None:
        """No message is larger than `bucket_bytes` or the largest tensor."""
        for tensors in buckets:
            for names in names_by_bucket({name: each.nbytes for name, each in tensors.items()}, bucket_bytes):
                flat = torch.cat([tensors[name].flatten() for name in names])
                shapes = {name: tensors[name].shape for name in names}
                self.broadcast_json([str(flat.dtype).removeprefix("torch."), shapes])
                self.sent_bytes += self.broadcast(flat).nbytes
        self.broadcast_json(None)

    def receive(self) -> Iterator[dict[str, Tensor]]:
        while header := self.broadcast_json(None):
            dtype, shapes = header
            sizes = list(map(prod, shapes.values()))
            flat = self.broadcast(torch.empty(sum(sizes), dtype=getattr(torch, dtype), device=self.device))
            yield {
                name: part.view(shapes[name]) for name, part in zip(shapes, flat.split(sizes), strict=True)
            }

    def all_to_all(self, received: Tensor, sent: Tensor, from_each: list[int], to_each: list[int]) -> None:
        self._group.alltoall_base(received, sent, from_each, to_each, dist.AllToAllOptions()).wait()
        self.sent_bytes += sent.nbytes

    def broadcast(self, tensor: Tensor, sender: int = 0) -> Tensor:
        options = dist.BroadcastOptions()
        options.rootRank = sender
        self._group.broadcast([tensor], options).wait()
        return tensor

    def broadcast_json(self, value: Any, sender: int = 0) -> Any:
        """The sender's value."""
        text = torch.frombuffer(bytearray(json.dumps(value).encode()), dtype=torch.uint8).to(self.device)
        length = int(self.broadcast(torch.tensor([len(text)], device=self.device), sender))
        received = self.broadcast(text if self.rank == sender else text.new_empty(length), sender)
        return json.loads(received.cpu().numpy().tobytes())
