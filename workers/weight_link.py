"""Tensors on their way from the first trainer rank to engines on other devices, by NCCL or Gloo."""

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
    """A process group of its own. Its rank 0 sends, and all others receive."""

    def __init__(self, store: dist.Store, rank: int, size: int, timeout_s: float) -> None:
        self.device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        kind: Any = dist.ProcessGroupNCCL if torch.cuda.is_available() else dist.ProcessGroupGloo
        self._group, self._is_sender = kind(store, rank, size, timedelta(seconds=timeout_s)), rank == 0

    def send(self, buckets: Iterable[dict[str, Tensor]], bucket_bytes: int) -> int:
        """No message is larger than `bucket_bytes` or the largest tensor. Returns the bytes sent."""
        sent = 0
        for tensors in buckets:
            for names in names_by_bucket({name: each.nbytes for name, each in tensors.items()}, bucket_bytes):
                flat = torch.cat([tensors[name].flatten() for name in names])
                shapes = {name: tensors[name].shape for name in names}
                self._broadcast_json([str(flat.dtype).removeprefix("torch."), shapes])
                sent += self._broadcast(flat).nbytes
        self._broadcast_json(None)
        return sent

    def receive(self) -> Iterator[dict[str, Tensor]]:
        while header := self._broadcast_json(None):
            dtype, shapes = header
            sizes = list(map(prod, shapes.values()))
            flat = self._broadcast(torch.empty(sum(sizes), dtype=getattr(torch, dtype), device=self.device))
            yield {
                name: part.view(shapes[name]) for name, part in zip(shapes, flat.split(sizes), strict=True)
            }

    def _broadcast(self, tensor: Tensor) -> Tensor:
        self._group.broadcast([tensor]).wait()
        return tensor

    def _broadcast_json(self, value: Any) -> Any:
        """The sender's value."""
        text = torch.frombuffer(bytearray(json.dumps(value).encode()), dtype=torch.uint8).to(self.device)
        length = int(self._broadcast(torch.tensor([len(text)], device=self.device)))
        received = self._broadcast(text if self._is_sender else text.new_empty(length))
        return json.loads(received.cpu().numpy().tobytes())
