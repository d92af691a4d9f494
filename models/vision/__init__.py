"""How a model reads images. Importing this, or `processor`, loads no torch."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from models.vision.processor import ImageProcessor

if TYPE_CHECKING:
    from transformers import PreTrainedConfig


@dataclass(frozen=True)
class Vision:
    """All that a worker needs, beside the model's folder, to turn images into features."""

    config: "PreTrainedConfig"  # of the whole model
    processor: ImageProcessor
    trained: bool = False  # the tower changes during the run, so its role holds one of its own

    @property
    def deepstack_layers(self) -> int:
        """After so many of the decoder's first layers, further features are added to an image's rows."""
        return len(getattr(self.config.vision_config, "deepstack_visual_indexes", None) or ())

    @property
    def width(self) -> int:
        """Of one token's features: its embedding, and then one for each of the `deepstack_layers`."""
        return self.config.text_config.hidden_size * (1 + self.deepstack_layers)
