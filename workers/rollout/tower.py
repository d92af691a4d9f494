"""Where an engine gets an image's features."""

from pathlib import Path

import torch
from torch import Tensor

from models.images import Image
from models.vision import Vision
from models.vision.features import frozen_tower


class EngineTower:
    """A frozen tower is the process's one, whose features the trainer's roles read too.

    A trained one is a copy. Like the rest of the engine, it has weights only while that is awake.
    """

    def __init__(self, vision: Vision, folder: Path, dtype: torch.dtype) -> None:
        from models.vision.tower import Tower  # slow to import

        self.vision, self._device = vision, torch.device("cuda" if torch.cuda.is_available() else "cpu")
        own = Tower(vision, dtype).requires_grad_(False).eval() if vision.trained else None
        self._encode = frozen_tower(vision, folder, dtype) if own is None else own.to_device()
        self._weights = {} if own is None else dict(own.weights())
        self.sleep()

    def __call__(self, image: Image) -> Tensor:
        """(the image's placeholders, `Vision.width`) on the engine's device."""
        return self._encode(image).to(self._device)

    def load(self, name: str, tensor: Tensor) -> None:
        self._weights[name].data = tensor.to(self._weights[name], copy=True)

    def not_loaded(self) -> list[str]:
        return [name for name, weight in self._weights.items() if not weight.numel()]

    def sleep(self) -> None:
        for weight in self._weights.values():
            weight.data = weight.new_empty(0)
