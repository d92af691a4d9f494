"""From an image file's bytes to its pixels. A reward function's own interpreter imports this too."""

from __future__ import annotations

import io
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from models.errors import UserError

if TYPE_CHECKING:
    import PIL.Image

FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM")  # others, as EPS, may run a program
_ORIENTATION = 0x0112  # EXIF's tag
_TURNS = {
    2: "FLIP_LEFT_RIGHT",
    3: "ROTATE_180",
    4: "FLIP_TOP_BOTTOM",
    5: "TRANSPOSE",
    6: "ROTATE_270",
    7: "TRANSVERSE",
    8: "ROTATE_90",
}


def decoded(content: bytes) -> PIL.Image.Image:
    """A file's first frame, as a viewer shows it."""
    with _opened(content) as picture:
        return as_shown(picture)


def as_shown(picture: PIL.Image.Image) -> PIL.Image.Image:
    """A copy in RGB, upright and on white."""
    import PIL.Image

    picture.load()
    turn, shown = _TURNS.get(_orientation(picture)), _on_white(_in_8_bits(picture))
    shown.info.clear()  # or whoever saves it, or reads its EXIF, would turn it again
    return shown.transpose(PIL.Image.Transpose[turn]) if turn else shown


def measured(content: bytes, max_pixels: int) -> tuple[int, int]:
    """The width and the height of what `decoded` gives. A broken file is refused, and a large one unread."""
    with _opened(content) as picture:
        require_within(size := picture.size, max_pixels)
        is_reduced = picture.draft(None, (1, 1))  # a JPEG's faults also show at an eighth of its size
        picture.load()
        width, height = size if is_reduced else picture.size  # Pillow turns a TIFF as it loads it
        return (height, width) if _orientation(picture) >= 5 else (width, height)


def require_within(size: tuple[int, int], max_pixels: int) -> None:
    width, height = size
    if width * height > max_pixels:
        raise UserError(
            f"the image has {width:,} x {height:,} pixels; data.max_image_pixels is {max_pixels:,}"
        )


def media_type(content: bytes) -> str:
    with _opened(content) as picture:
        return "image/jpeg" if picture.format == "MPO" else f"image/{str(picture.format).lower()}"


@contextmanager
def _opened(content: bytes) -> Iterator[PIL.Image.Image]:
    import PIL.Image

    try:
        with PIL.Image.open(io.BytesIO(content), formats=FORMATS) as picture:
            yield picture
    except (UserError, MemoryError):
        raise
    except PIL.Image.DecompressionBombError:
        raise UserError("the image has far more pixels than data.max_image_pixels allows") from None
    except PIL.UnidentifiedImageError:
        raise UserError(f"the image is broken, or is none of {', '.join(FORMATS)}") from None
    except Exception as error:  # each decoder has errors of its own
        raise UserError(f"the image is broken: {error}") from None


def _orientation(picture: PIL.Image.Image) -> int:
    try:
        orientation = picture.getexif().get(_ORIENTATION)
    except Exception:  # a viewer shows a photo with malformed EXIF as it is stored
        return 1
    return orientation if isinstance(orientation, int) and orientation in _TURNS else 1


def _in_8_bits(picture: PIL.Image.Image) -> PIL.Image.Image:
    """Pillow 13 clips deeper greys at 255 instead of scaling them."""
    if picture.mode[0] not in "IF":
        return picture
    import numpy as np
    import PIL.Image

    deep = np.nan_to_num(np.asarray(picture))
    white = 65535 if picture.mode != "F" else 1 if deep.max() <= 1 else 255
    grey = (deep.clip(0, white) * np.float32(255 / white)).round().astype(np.uint8)
    if (transparent := picture.info.get("transparency")) is not None:
        grey[deep == transparent] = 255
    return PIL.Image.fromarray(grey)


def _on_white(picture: PIL.Image.Image) -> PIL.Image.Image:
    import PIL.Image

    if not picture.has_transparency_data:
        return picture.convert("RGB")
    white = PIL.Image.new("RGBA", picture.size, "white")
    return PIL.Image.alpha_composite(white, picture.convert("RGBA")).convert("RGB")
