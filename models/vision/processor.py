"""From an image to its tokens, which needs no torch, and to its pixels."""

import json
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from models.errors import UserError
from models.images import Image
from models.vision.families import VISION_FAMILIES, Options, Size, VisionFamily

if TYPE_CHECKING:
    from torch import Tensor
    from transformers import PreTrainedConfig

_BOUNDS = {"min_pixels": "shortest_edge", "max_pixels": "longest_edge"}  # Qwen's other names for its `size`


@dataclass(frozen=True)
class ImageProcessor:
    """A model's image processor, with `model.image_processor` applied."""

    model_type: str
    options: Options
    token_id: int  # the placeholder's
    tile_tokens: int

    @classmethod
    def open(cls, folder: Path, config: "PreTrainedConfig", overrides: Options) -> Self | None:
        """`config` is the whole model's. `None` if it reads no images, or its folder has no processor."""
        family = VISION_FAMILIES.get(config.model_type)
        if not family or not (stored := _stored_options(folder)):
            return None
        _check(overrides, family)
        options = _changed(_changed({**family.fixed, **family.adjustable}, stored), overrides)
        return cls(config.model_type, options, config.image_token_id, family.tile_tokens(config))

    def save(self, folder: Path) -> None:
        """Put its settings into the folder's processor, in place of those that it has."""
        file = folder / "processor_config.json"
        file.write_text(json.dumps({**_read(file), "image_processor": self.options}, indent=2))

    @property
    def family(self) -> VisionFamily:
        return VISION_FAMILIES[self.model_type]

    @property
    def marker(self) -> str:
        """What the chat template writes for an image."""
        return self.family.marker

    def expand(self, image: Image) -> str:
        """The text that takes the marker's place. It is tokenised together with the text around it."""
        tile = self.family.placeholder * self.tile_tokens
        return self.family.expand((image.height, image.width), self._options_for(image), tile)

    def count(self, image: Image) -> int:
        """How many placeholders the image has, and so how many rows of features."""
        return self.expand(image).count(self.family.placeholder)

    def grid(self, image: Image) -> Size:
        """Its rows and columns of tokens, in a family with M-RoPE."""
        assert self.family.grid
        return self.family.grid((image.height, image.width), self._options_for(image))

    def pixels(self, image: Image) -> dict[str, "Tensor"]:
        """The arguments of transformers' `get_image_features`, in host memory."""
        processor = _built(self.family.processor, json.dumps(self._options_for(image)))
        outputs = processor([image.open()], return_tensors="pt")
        return {name: outputs[name] for name in self.family.inputs if name in outputs}

    def _options_for(self, image: Image) -> Options:
        """An image's own bounds on its pixels apply within the model's, in a family that has any."""
        if not (image.options and self.family.grid):
            return self.options
        fewest, most = (self.options["size"][name] for name in _BOUNDS.values())
        own = {name: min(max(value, fewest), most) for name, value in image.options if name in _BOUNDS}
        return _changed(self.options, own)


@lru_cache(maxsize=16)
def _built(kind: str, options: str) -> Any:
    import transformers

    return getattr(transformers, kind).from_dict(json.loads(options))


def _stored_options(folder: Path) -> Options:
    """transformers 5 saves them within the whole processor's file, and 4 in a file of their own."""
    whole, own = (_read(folder / f"{name}_config.json") for name in ("processor", "preprocessor"))
    return whole.get("image_processor", own)


def _read(file: Path) -> Options:
    try:
        return dict(json.loads(file.read_bytes())) if file.exists() else {}
    except (ValueError, TypeError) as error:
        raise UserError(f"cannot read {file}: {error}") from error


def _changed(options: Options, changes: Options) -> Options:
    """Sizes are merged key by key, a null changes nothing, and `_BOUNDS` become a part of `size`."""
    merged = dict(options)
    bounds = {name: changes.get(name) for name in _BOUNDS}
    for name, value in [*changes.items(), ("size", bounds)]:
        if isinstance(value, dict):
            stated = {_BOUNDS.get(key, key): each for key, each in value.items() if each is not None}
            merged |= {name: merged.get(name, {}) | stated} if stated else {}
        elif value is not None and name not in _BOUNDS:
            merged[name] = value
    return merged


def _check(overrides: Options, family: VisionFamily) -> None:
    """Only what changes the number of tokens may be set. The rest belongs to the tower's weights."""
    allowed = _flat(family.adjustable) | (dict.fromkeys(_BOUNDS, 1) if family.grid else {})
    for name, value in _flat(overrides).items():
        if name not in allowed:
            raise UserError(f"model.image_processor.{name}: this model has only {', '.join(allowed)}")
        kind = type(allowed[name])
        if type(value) not in (kind, int if kind is float else kind) or (kind is not bool and value <= 0):
            wanted = {bool: "true or false", int: "a whole number above 0", float: "a number above 0"}[kind]
            raise UserError(f"model.image_processor.{name} is {value!r}, and must be {wanted}")


def _flat(options: Options) -> dict[str, Any]:
    nested = {name: value for name, value in options.items() if isinstance(value, dict)}
    plain = {name: value for name, value in options.items() if name not in nested}
    return plain | {f"{name}.{key}": each for name, value in nested.items() for key, each in value.items()}
