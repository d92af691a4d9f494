"""Parking tensors in host memory."""

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor, UntypedStorage


class Offload:
    """Moves whole storages, so that every view of them, Megatron's included, is valid again afterwards."""

    def __init__(self, tensors: Iterable[Tensor], frozen: bool = False) -> None:
        storages = {tensor.untyped_storage().data_ptr(): tensor.untyped_storage() for tensor in tensors}
        self._storages = list(storages.values())
        self._copies: dict[UntypedStorage, list[Tensor]] = {}  # each storage's consecutive parts
        self._away, self._frozen = False, frozen
        self.has_changed = True  # since the last copy to the host, which is not made again if `frozen`

    def to_host(self) -> None:
        if self._away:
            return
        self._copies = self._copies or {storage: _host_parts(storage) for storage in self._storages}
        for storage, copies in self._copies.items():
            if self.has_changed:
                for part, copy in _paired(storage, copies):
                    copy.copy_(part)
            storage.resize_(0)
        self._away, self.has_changed = True, not self._frozen

    def host_copy(self, view: Tensor) -> Tensor:
        """A contiguous copy of any view, read from wherever its storage's content is at present."""
        if not (self._away and (copies := self._copies.get(view.untyped_storage()))):
            return view.to("cpu", copy=True, memory_format=torch.contiguous_format)
        last = sum((size - 1) * stride for size, stride in zip(view.shape, view.stride(), strict=True))
        start = int(view.storage_offset()) * view.itemsize
        spanned = torch.cat(list(_between(copies, start, start + (last + 1) * view.itemsize)))
        return spanned.view(view.dtype).as_strided(view.shape, view.stride()).contiguous()

    def to_device(self) -> None:
        if not self._away:
            return
        return_freed_memory()
        for storage, copies in self._copies.items():
            storage.resize_(sum(map(len, copies)))
            for part, copy in _paired(storage, copies):
                part.copy_(copy, non_blocking=True)
        self._away = False


def return_freed_memory() -> None:
    """Empty torch's cache. This must come before anything that stays on the GPU is put there.

    Torch would cut it out of a larger freed segment, such as the gradients'. The rest of that segment could
    then go neither to vLLM, nor to the next gradients.
    """
    torch.cuda.empty_cache()


def _between(parts: list[Tensor], start: int, stop: int) -> Iterator[Tensor]:
    """What each of these consecutive parts has of a range of their whole."""
    for part in parts:
        if start < len(part) and stop > 0:
            yield part[max(start, 0) : stop]
        start, stop = start - len(part), stop - len(part)


def _host_parts(storage: UntypedStorage) -> list[Tensor]:
    """Room for a copy, in parts whose sizes are powers of two: torch 2.11 rounds pinned blocks up to one."""
    size = storage.nbytes()
    sizes = [1 << bit for bit in reversed(range(size.bit_length())) if size >> bit & 1]
    return [torch.empty(each, dtype=torch.uint8, pin_memory=storage.is_cuda) for each in sizes]


def _paired(storage: UntypedStorage, copies: list[Tensor]) -> Iterable[tuple[Tensor, Tensor]]:
    """Each of the storage's parts, as bytes, with its copy."""
    whole = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
    return zip(whole.split([len(copy) for copy in copies]), copies, strict=True)
