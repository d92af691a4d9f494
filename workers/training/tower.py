"""A role's vision tower on a rank of the first stage. It runs before and after the pipeline's schedule.

Between the two, features and their gradients wait in host memory, so the device holds only those of the
micro-batches that are under way.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import batched
from pathlib import Path
from typing import Any

import torch
from megatron.core import parallel_state
from torch import Tensor

from models.images import Image
from models.parallel.packing import Portion
from models.vision import Vision
from workers.settings import ParallelSettings


class Features:
    """Those of each image in one pass."""

    def __init__(self, by_image: dict[Image, Tensor], empty: Tensor, trained: bool = False) -> None:
        """`empty` has no rows, but the features' width and type, and is on the device."""
        self.by_image, self._empty, self._device, self._trained = by_image, empty, empty.device, trained
        self._gradients: dict[Image, list[tuple[slice, Tensor]]] = defaultdict(list)

    def of(self, portions: Sequence[Portion]) -> Tensor:
        """On the device. If the tower is `trained`, the backward pass leaves their gradient here."""
        if not portions:  # under LoRA, this rank's backward pass would else stop before that of its peers
            return self._empty.detach().requires_grad_(self._trained)
        parts = [self.by_image[image][rows] for image, rows in portions]
        joined = torch.cat(parts).pin_memory() if self._empty.is_cuda else torch.cat(parts)
        features = joined.to(self._device, non_blocking=True).requires_grad_(self._trained)

        def keep(gradient: Tensor) -> None:
            on_host = gradient.to("cpu", non_blocking=True).split(list(map(len, parts)))
            for (image, rows), part in zip(portions, on_host, strict=True):
                self._gradients[image].append((rows, part))

        if self._trained:
            features.register_hook(keep)
        return features

    def gradient(self, image: Image) -> Tensor:
        """Of this rank's rows, summed over all the image's uses, in float32 and on the device."""
        total = torch.zeros(self.by_image[image].shape, device=self._device)
        for rows, part in self._gradients.pop(image, ()):
            total[rows] += part.to(self._device, non_blocking=True)  # in the stream, behind its way out
        return total


class OwnTower:
    """One whose weights change. A replica's tensor- and context-parallel ranks each take other images."""

    def __init__(self, vision: Vision, folder: Path, dtype: torch.dtype, layout: ParallelSettings) -> None:
        from models.vision.tower import Tower  # slow to import

        self.module, self._vision, self._dtype = Tower.load(vision, folder, dtype).describe(), vision, dtype
        self._device = next(self.module.parameters()).device
        self._tp = parallel_state.get_tensor_model_parallel_group()
        self._cp = parallel_state.get_context_parallel_group()
        self._holding_rows = (
            [self._tp, self._cp] if layout.sequence else [self._cp]
        )  # other ones on each rank
        self._place = self._cp.rank() * self._tp.size() + self._tp.rank()
        if layout.recompute:
            self.module.recompute_layers()

    @torch.no_grad()
    def encode(self, images: Iterable[Image]) -> dict[Image, Tensor]:
        """Each image's features, in host memory."""
        features: dict[Image, Tensor] = {}
        for chosen in self._rounds(images):
            counts = [self._vision.processor.count(image) for image in chosen]
            joined = torch.zeros(sum(counts), self._vision.width, dtype=self._dtype, device=self._device)
            if self._place < len(chosen):
                joined.split(counts)[self._place].copy_(self.module(chosen[self._place]))
            _sum(joined, [self._tp, self._cp])
            features |= dict(zip(chosen, joined.cpu().split(counts), strict=True))
        return features

    def backward(self, features: Features) -> None:
        """Encode each image again, and add to the weights' gradients, which the ranks must then sum."""
        for chosen in self._rounds(features.by_image):
            gradients = [features.gradient(image) for image in chosen]
            joined = torch.cat(gradients)
            _sum(joined, self._holding_rows)
            if self._place < len(chosen):
                own = joined.split(list(map(len, gradients)))[self._place]
                self.module(chosen[self._place]).backward(own.to(self._dtype))

    def _rounds(self, images: Iterable[Image]) -> Iterable[tuple[Image, ...]]:
        """An image for each rank at a time, with those of like cost together."""
        return batched(sorted(images, key=self._vision.processor.count), self._tp.size() * self._cp.size())


def _sum(tensor: Tensor, groups: list[Any]) -> None:
    for group in groups:
        if group.size() > 1:
            torch.distributed.all_reduce(tensor, group=group)
