"""Parking tensors in host memory."""

from collections.abc import Iterable

import torch
from torch import Tensor, UntypedStorage


class Offload:
    """Moves whole storages, so that every view of them, Megatron's included, is valid again afterwards."""

    def __init__(self, tensors: Iterable[Tensor], frozen: bool = False) -> None:
        storages = {tensor.untyped_storage().data_ptr(): tensor.untyped_storage() for tensor in tensors}
        self._storages = list(storages.values())
        self._copies: list[list[Tensor]] = []  # for each storage, its consecutive parts
        self._away, self._frozen = False, frozen

    def to_host(self) -> None:
        if self._away:
            return
        current = self._frozen and bool(self._copies)
        self._copies = self._copies or [_host_parts(storage) for storage in self._storages]
        for storage, copies in zip(self._storages, self._copies, strict=True):
            if not current:
                for part, copy in _paired(storage, copies):
                    copy.copy_(part)
            storage.resize_(0)
        self._away = True

    def host_copy(self, view: Tensor) -> Tensor:
        """A contiguous copy of any view, read from wherever its storage's content is at present."""
        parked = zip(self._storages, self._copies, strict=True) if self._away else ()
        for storage, copies in parked:
            if storage is view.untyped_storage():
                whole = torch.cat(copies).view(view.dtype)
                return whole.as_strided(view.shape, view.stride(), view.storage_offset()).contiguous()
        return view.to("cpu", copy=True, memory_format=torch.contiguous_format)

    def to_device(self) -> None:
        if not self._away:
            return
        for storage, copies in zip(self._storages, self._copies, strict=True):
            storage.resize_(sum(map(len, copies)))
            for part, copy in _paired(storage, copies):
                part.copy_(copy, non_blocking=True)
        self._away = False


def _host_parts(storage: UntypedStorage) -> list[Tensor]:
    """Room for a copy, in parts whose sizes are powers of two: torch 2.11 rounds pinned blocks up to one."""
    size = storage.nbytes()
    sizes = [1 << bit for bit in reversed(range(size.bit_length())) if size >> bit & 1]
    return [torch.empty(each, dtype=torch.uint8, pin_memory=storage.is_cuda) for each in sizes]


def _paired(storage: UntypedStorage, copies: list[Tensor]) -> Iterable[tuple[Tensor, Tensor]]:
    """Each of the storage's parts, as bytes, with its copy."""
    whole = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
    return zip(whole.split([len(copy) for copy in copies]), copies, strict=True)
