"""The part of each Hugging Face matrix that one rank of an engine keeps."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

# By `kind_of` a tensor's name: top, bottom, left and right. A tensor without an entry is kept whole.
type Regions = dict[str, Sequence[int]]
type Index = tuple[slice, ...]

_LAYER = re.compile(r"\.(\d+)\.")


def kind_of(name: str) -> str:
    """The name without its layer's number, so that regions are few."""
    return _LAYER.sub(".", name, count=1)


def is_in_layer(name: str) -> bool:
    return bool(_LAYER.search(name))


def layer_of(name: str) -> int:
    return int(_LAYER.findall(name)[0])


def index_of(regions: Regions, kind: str) -> Index:
    return (slice(*regions[kind][:2]), slice(*regions[kind][2:])) if kind in regions else ()


def shape_within(shape: Sequence[int], index: Index) -> tuple[int, ...]:
    return (*(len(range(size)[each]) for size, each in zip(shape, index, strict=False)), *shape[len(index) :])


class Part(NamedTuple):
    """Of a tensor, the values at `index`."""

    shape: tuple[int, ...]  # the whole tensor's
    index: Index  # type: ignore[assignment]
    values: Tensor

    def padded(self) -> Tensor:
        """In the whole tensor's shape, which vLLM's loaders expect. NaN shows any use of the rest."""
        if self.values.shape == self.shape:
            return self.values
        whole = self.values.new_full(self.shape, torch.nan)
        whole[self.index] = self.values
        return whole


type Bucket = dict[str, Tensor] | dict[str, Part]
