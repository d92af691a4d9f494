"""Experts' weights on their way from the ranks that hold them to those of an engine, each its own part."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from math import prod

import torch
from torch import Tensor

from models.parallel.regions import Part, Regions, index_of, kind_of, layer_of, shape_within

# An all-to-all: what to receive into, what to send, and the sizes from and to each rank.
type AllToAll = Callable[[Tensor, Tensor, list[int], list[int]], object]


@dataclass(frozen=True)
class ExpertTransfer:
    """Both lists go by the rank in a group, and are the same on all its ranks."""

    held: Sequence[Mapping[str, Sequence[int]]]  # the shapes of the tensors that a rank sends from
    kept: Sequence[Regions | None]  # `None` for a rank that only sends
    dtype: torch.dtype
    device: torch.device
    bucket_bytes: int

    def run(
        self, rank: int, tensors: Mapping[str, Callable[[], Tensor]], all_to_all: AllToAll
    ) -> Iterator[dict[str, Part]]:
        """Sends from this rank's `tensors`, and yields what it keeps, a bucket at a time."""
        for names in self._rounds():
            own = [(kind_of(name), tensors[name]()) for name in names[rank]]
            outgoing = [
                [] if regions is None else [each[index_of(regions, kind)] for kind, each in own]
                for regions in self.kept
            ]
            sent, sent_sizes = self._buffer([[each.shape for each in parts] for parts in outgoing])
            parts = [each for parts in outgoing for each in parts]
            for place, part in zip(sent.split([each.numel() for each in parts]), parts, strict=False):
                place.view(part.shape).copy_(part)
            bucket, received, received_sizes = self._expected(names, self.kept[rank])
            all_to_all(received, sent, received_sizes, sent_sizes)
            yield bucket

    def _expected(
        self, names: list[list[str]], regions: Regions | None
    ) -> tuple[dict[str, Part], Tensor, list[int]]:
        """The parts that a round brings, as views of a new buffer, and the size of each sender's."""
        if regions is None:
            return {}, *self._buffer([[] for _ in names])
        whole = {name: tuple(held[name]) for held, own in zip(self.held, names, strict=True) for name in own}
        indices = {name: index_of(regions, kind_of(name)) for name in whole}
        shapes = {name: shape_within(whole[name], indices[name]) for name in whole}
        buffer, sizes = self._buffer([[shapes[name] for name in own] for own in names])
        places = zip(shapes, buffer.split([*map(prod, shapes.values())]), strict=True)
        parts = {name: Part(whole[name], indices[name], place.view(shapes[name])) for name, place in places}
        return parts, buffer, sizes

    def _buffer(self, shapes_by_rank: Sequence[Sequence[Sequence[int]]]) -> tuple[Tensor, list[int]]:
        sizes = [sum(map(prod, shapes)) for shapes in shapes_by_rank]
        return torch.empty(sum(sizes), dtype=self.dtype, device=self.device), sizes

    def _rounds(self) -> Iterator[list[list[str]]]:
        """The names that each rank sends at a time.

        All holders of a layer's experts send at once, and the layers go in order: to quantise one, an engine
        holds on to its tensors until it is whole.
        """
        layers: dict[int, list[list[str]]] = defaultdict(lambda: [[] for _ in self.held])
        for rank, held in enumerate(self.held):
            for name in held:
                layers[layer_of(name)][rank].append(name)
        kinds = {kind_of(name): shape for held in self.held for name, shape in held.items()}
        sizes = (
            prod(shape_within(shape, index_of(regions, kind)))
            for regions in self.kept
            if regions is not None
            for kind, shape in kinds.items()
        )
        at_once = max(1, self.bucket_bytes // (max([1, *sizes]) * self.dtype.itemsize * len(self.held)))
        for layer in sorted(layers):
            for start in range(0, max(map(len, layers[layer])), at_once):
                yield [names[start : start + at_once] for names in layers[layer]]
