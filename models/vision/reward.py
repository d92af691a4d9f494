"""Which reward models read images."""

from pathlib import Path
from typing import TYPE_CHECKING

from models.families import unsupported
from models.vision.processor import ImageProcessor

if TYPE_CHECKING:
    from transformers import PreTrainedConfig


def reward_processor(folder: Path, config: "PreTrainedConfig") -> ImageProcessor | None:
    """That of a multimodal classifier with one output, whose language model runs on a port."""
    processor = ImageProcessor.open(folder, config, {})
    return processor if processor and config.num_labels == 1 and not unsupported(config.text_config) else None
