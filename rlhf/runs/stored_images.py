"""Images in stored JSON: each is written once, and referred to by its hash wherever it stands."""

from base64 import b64decode, b64encode
from collections.abc import Iterable, Mapping
from typing import Any

from models.images import Image, ImageSpan, ImageSpans

IMAGE = "image of hash"  # the one key of a reference


def stored_images(images: Iterable[Image]) -> list[list[Any]]:
    return [[x.hash, x.width, x.height, x.options, b64encode(x.read()).decode()] for x in images]


def restored_images(stored: Iterable[list[Any]]) -> dict[str, Image]:
    return {
        hash: Image(hash, width, height, tuple(map(tuple, options)), b64decode(content))
        for hash, width, height, options, content in stored
    }


def restored_spans(stored: Iterable[Any], images: Mapping[str, Image]) -> ImageSpans:
    return tuple(ImageSpan(images[image[IMAGE]], start, length) for image, start, length in stored)
