"""The one frozen tower that a process has of each model, with the features of its latest images."""

import json
from pathlib import Path

import torch
from cachetools import LRUCache
from torch import Tensor

from models.images import Image
from models.vision import Vision

CACHE_BYTES = 4 * 2**30  # of host memory, for each tower


class FrozenTower:
    """The engine and all roles of a model share it. Its weights are read when the first image comes."""

    def __init__(self, vision: Vision, folder: Path, dtype: torch.dtype) -> None:
        self._arguments = vision, folder, dtype
        self._tower: torch.nn.Module | None = None
        self._cache: LRUCache[str, Tensor] = LRUCache(CACHE_BYTES, lambda features: features.nbytes)

    def load(self) -> torch.nn.Module:
        """Put the weights on the device, where they stay, unless they are there."""
        if self._tower is None:
            from models.vision.tower import Tower  # slow to import

            with torch.inference_mode(False):
                self._tower = Tower.load(*self._arguments).requires_grad_(False).eval()
        return self._tower

    def __call__(self, image: Image) -> Tensor:
        """(the image's placeholders, `Vision.width`) in host memory. The caller must not change them."""
        if (features := self._cache.get(image.hash)) is None:
            with torch.inference_mode(False):  # the engine's features may go into a backward pass
                features = self.load()(image).cpu()
            if features.nbytes <= self._cache.maxsize:
                self._cache[image.hash] = features
        return features


_towers: dict[tuple[Path, torch.dtype, str], FrozenTower] = {}


def frozen_tower(vision: Vision, folder: Path, dtype: torch.dtype) -> FrozenTower:
    """This process's tower with the weights in `folder`."""
    key = folder, dtype, json.dumps(vision.processor.options, sort_keys=True)
    return _towers.setdefault(key, FrozenTower(vision, folder, dtype))
