"""Estimates for a vision tower, which is whole on each device and takes one image at a time."""

from dataclasses import dataclass
from typing import Self

import torch

from models.images import Image
from models.vision import Vision

_HUGE = (Image("", 10**5, 10**5), Image("", 10**5, 10**4))  # no image becomes more tokens than one of these


@dataclass(frozen=True)
class TowerShape:
    parameters: int
    layers: int
    most_tokens: int  # of one image
    saved: float  # numbers that one layer keeps for its backward pass, for each token
    residual: float  # the same for a layer that is computed again

    @classmethod
    def of(cls, vision: Vision) -> Self:
        from models.vision.tower import Tower  # slow to import

        with torch.device("meta"):
            parameters = sum(each.numel() for each in Tower(vision, torch.float32).parameters())
        config, processor = vision.config.vision_config, vision.processor
        if hasattr(config, "spatial_merge_size"):
            patches, layers = config.spatial_merge_size**2, config.depth
        else:
            patches = (config.image_size // config.patch_size) ** 2 / processor.tile_tokens
            layers = config.num_hidden_layers
        saved = 12 * config.hidden_size + 4 * config.intermediate_size  # transformers' layers are not fused
        most_tokens = max(map(processor.count, _HUGE))
        return cls(parameters, layers, most_tokens, patches * saved, patches * config.hidden_size)

    def activations(
        self, context: int, itemsize: int, backward: bool = False, recompute: bool = False
    ) -> int:
        """Bytes, for the largest image that fits into the context."""
        kept = self.layers * (self.residual if recompute else self.saved) if backward else 0
        return int(min(self.most_tokens, context) * (kept + self.saved) * itemsize)
