"""Which of a run's models read images, and how."""

from dataclasses import replace
from pathlib import Path

from models.errors import UserError
from models.families import is_ported
from models.files.language_model import is_multimodal, language_config
from models.files.source import read_config
from models.settings import ModelSettings
from models.vision import Vision
from models.vision.families import VISION_FAMILIES
from models.vision.processor import ImageProcessor


def open_vision(folder: Path, settings: ModelSettings) -> Vision | None:
    """The policy's, or `None` if it reads only text."""
    if is_multimodal(folder) and is_ported(read_config(folder, settings.config, "model.path")):
        config = read_config(folder, {}, "model.path", whole=True)
        if processor := ImageProcessor.open(folder, config, settings.image_processor):
            return Vision(config, processor, trained=settings.vision == "train")
    if settings.vision == "train" or settings.image_processor:
        key = "model.image_processor" if settings.image_processor else "model.vision"
        raise UserError(
            f"{key} is set, but model.path reads no images. That takes a folder with its processor's files, "
            f"one of the types {', '.join(VISION_FAMILIES)}, and options that its port covers"
        )
    return None


def vision_like(policy: Vision | None, folder: Path, key: str) -> Vision | None:
    """That of a model which is given the policy's ids, if an image becomes the same tokens for both."""
    if not (policy and is_multimodal(folder) and is_ported(read_config(folder, {}, key))):
        return None
    config, given = read_config(folder, {}, key, whole=True), policy.processor
    own = ImageProcessor.open(folder, config, {})
    if not own or not is_ported(language_config(config)) or _layout(own) != _layout(given):
        return None
    sizes = {name: given.options[name] for name in given.family.adjustable}
    return Vision(config, replace(own, options={**own.options, **sizes}))


def _layout(processor: ImageProcessor) -> tuple[object, ...]:
    fixed = [processor.options[name] for name in processor.family.fixed]
    return processor.family, processor.token_id, processor.tile_tokens, fixed
