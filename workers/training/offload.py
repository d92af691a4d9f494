"""Parking tensors in host memory."""

from collections.abc import Iterable

import torch
from torch import Tensor


class Offload:
    """Moves whole storages, so that every view of them, Megatron's included, is valid again afterwards."""

    def __init__(self, tensors: Iterable[Tensor], frozen: bool = False) -> None:
        storages = {tensor.untyped_storage().data_ptr(): tensor.untyped_storage() for tensor in tensors}
        self._storages = list(storages.values())
        self._copies: list[torch.UntypedStorage] = []
        self._away, self._frozen = False, frozen

    def to_host(self) -> None:
        if self._away:
            return
        current = self._frozen and bool(self._copies)
        self._copies = self._copies or [
            torch.empty(storage.nbytes(), dtype=torch.uint8, pin_memory=storage.is_cuda).untyped_storage()
            for storage in self._storages
        ]
        for storage, copy in zip(self._storages, self._copies, strict=True):
            if not current:
                copy.copy_(storage)
            storage.resize_(0)
        self._away = True

    def to_device(self) -> None:
        if not self._away:
            return
        for storage, copy in zip(self._storages, self._copies, strict=True):
            storage.resize_(copy.nbytes())
            storage.copy_(copy, non_blocking=True)
        self._away = False
