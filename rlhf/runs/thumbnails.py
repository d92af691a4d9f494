"""Small copies of the images of logged samples, which the report shows."""

import io
from base64 import b64encode
from collections.abc import Iterable
from typing import Any

from models.images import Image

SIDE = 256  # pixels
STEP_BYTES = 4 << 20  # of one file in `samples/`


class Thumbnails:
    """Those of one file. Only an image's first entry has its JPEG, and none has once the file is full."""

    def __init__(self) -> None:
        self._seen: set[str] = set()
        self._bytes = 0

    def entries(self, images: Iterable[Image]) -> list[dict[str, Any]]:
        return [{"hash": x.hash, "width": x.width, "height": x.height, **self._jpeg(x)} for x in images]

    def _jpeg(self, image: Image) -> dict[str, str]:
        if image.hash in self._seen or self._bytes >= STEP_BYTES:
            return {}
        self._seen.add(image.hash)
        (picture := image.open()).thumbnail((SIDE, SIDE))
        picture.save(file := io.BytesIO(), "JPEG", quality=80)
        self._bytes += len(text := b64encode(file.getvalue()).decode())
        return {"jpeg": text} if self._bytes <= STEP_BYTES else {}
