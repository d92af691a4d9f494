"""Which part of each tensor vLLM's loaders read. That differs by family and by rank, and they do not say."""

from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from models.parallel.regions import Regions, kind_of

_NOTHING = (0, 0, 0, 0)


class Reads(TorchDispatchMode):
    """While it is entered, `regions` grows to cover all that is read of the watched matrices."""

    def __init__(self) -> None:
        super().__init__()
        self.regions: Regions = {}
        self._watched: WeakKeyDictionary[torch.UntypedStorage, tuple[str, int]] = WeakKeyDictionary()

    def watch(self, name: str, matrix: Tensor) -> None:
        """It must be contiguous, and fill a storage of its own."""
        self._watched[matrix.untyped_storage()] = kind_of(name), matrix.shape[1]
        self.regions.setdefault(kind_of(name), _NOTHING)

    def __torch_dispatch__(self, op: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        result = op(*args, **kwargs or {})
        made = {each.untyped_storage() for each in tree_leaves(result) if isinstance(each, Tensor)}
        for view in (each for each in tree_leaves((args, kwargs)) if isinstance(each, Tensor)):
            storage = view.untyped_storage()
            only_viewed = op.is_view and made == {storage}  # `reshape` and `to` copy where they must
            if storage in self._watched and view.numel() and not only_viewed:
                kind, width = self._watched[storage]
                self.regions[kind] = _covering(self.regions[kind], _bounds(view, width))
        return result


def _bounds(view: Tensor, width: int) -> tuple[int, int, int, int]:
    """A region that covers this view of a matrix."""
    reaches = [((size - 1) * stride, stride) for size, stride in zip(view.shape, view.stride(), strict=True)]
    top, left = divmod(int(view.storage_offset()), width)
    bottom = top + 1 + (left + sum(reach for reach, _ in reaches)) // width
    right = left + 1 + sum(reach for reach, stride in reaches if stride % width)
    return (top, bottom, left, right) if right <= width else (top, bottom, 0, width)


def _covering(old: Any, new: tuple[int, int, int, int]) -> tuple[int, ...]:
    if old == _NOTHING:
        return new
    return tuple(
        pick(pair) for pick, pair in zip((min, max, min, max), zip(old, new, strict=True), strict=True)
    )
