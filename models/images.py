"""One image, and its place among tokens. Processes without torch need both."""

import hashlib
import io
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple
from weakref import WeakValueDictionary

import numpy as np

from models.errors import UserError

if TYPE_CHECKING:
    import PIL.Image

MAX_PIXELS = 64_000_000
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
_received: "WeakValueDictionary[str, Image]" = WeakValueDictionary()


@dataclass(frozen=True)
class Image:
    """An image file's content. Two are equal if their bytes and their options are.

    On the controller its bytes may stay on a disk. Pickling reads them, so any other process has them,
    and holds them once however often they arrive.
    """

    hash: str  # of the bytes and the options. A cache of features must add the processor's settings
    width: int  # of what `open` returns
    height: int
    options: tuple[tuple[str, int], ...] = ()  # its own settings for the image processor, as `min_pixels`
    source: bytes | Callable[[], bytes] = field(default=b"", compare=False, repr=False)

    @staticmethod
    def of(content: bytes, options: Mapping[str, int] = {}, max_pixels: int = MAX_PIXELS) -> "Image":
        """The image in a file's bytes. It is refused if it is broken, or from its header if too large."""
        with _opened(content) as picture:
            width, height = picture.size
            if width * height > max_pixels:
                raise UserError(
                    f"the image has {width:,} x {height:,} pixels; data.max_image_pixels is {max_pixels:,}"
                )
            is_reduced = picture.draft(None, (1, 1))  # a JPEG's faults also show at an eighth of its size
            picture.load()
            if not is_reduced:
                width, height = picture.size  # Pillow turns a TIFF as it loads it
            if _orientation(picture) >= 5:
                width, height = height, width
        ordered = tuple(sorted(options.items()))
        digest = hashlib.sha256(content)
        digest.update(repr(ordered).encode())
        return Image(digest.hexdigest(), width, height, ordered, content)

    def read(self) -> bytes:
        """The file's bytes."""
        return self.source if isinstance(self.source, bytes) else self.source()

    def open(self) -> "PIL.Image.Image":
        """Its RGB pixels as a viewer shows them: upright, on white, and the first frame of several."""
        import PIL.Image

        with _opened(self.read()) as picture:
            picture.load()
            turn, shown = _TURNS.get(_orientation(picture)), _on_white(_in_8_bits(picture))
        shown.info.clear()  # or whoever saves it, or reads its EXIF, would turn it again
        return shown.transpose(PIL.Image.Transpose[turn]) if turn else shown

    def __reduce__(self) -> tuple[Any, ...]:
        return _receive, (self.hash, self.width, self.height, self.options, self.read())


class ImageSpan(NamedTuple):
    """The tokens that stand for an image, from its first placeholder to its last.

    Markers around them are outside it, and any text between its tiles is inside. The placeholders in it
    take the image's features. One that is in no span is an ordinary token.
    """

    image: Image
    start: int
    length: int

    @property
    def stop(self) -> int:
        return self.start + self.length


type ImageSpans = tuple[ImageSpan, ...]  # those of one sequence, in its order


def spans_within(spans: Iterable[ImageSpan], start: int, stop: float = np.inf, to: int = 0) -> ImageSpans:
    """The spans of `ids[start:stop]`, once those tokens are moved to the index `to`."""
    return tuple(x._replace(start=x.start - start + to) for x in spans if start <= x.start < stop)


def distinct_images(sequences: Iterable[ImageSpans]) -> dict[str, Image]:
    """Each image once, by its hash, in the order of their first use."""
    return {span.image.hash: span.image for spans in sequences for span in spans}


def with_records(spans: ImageSpans, images: Mapping[str, Image]) -> ImageSpans:
    """The same spans with these records, so that pickle writes an image's bytes once."""
    return tuple(span._replace(image=images[span.image.hash]) for span in spans)


def identities(ids: Sequence[int] | np.ndarray, spans: ImageSpans) -> np.ndarray:
    """The ids, with each span's tokens replaced by a negative number from its image's hash.

    Compare or hash these in place of the ids, which are the same for any two images of one size.
    What two such sequences have in common never ends within an image.
    """
    if not spans:
        return np.asarray(ids)
    marked = np.array(ids, np.int64)
    for span in spans:
        marked[span.start : span.stop] = -1 - int(span.image.hash[:15], 16)
    return marked


def _receive(*fields: Any) -> Image:
    image = Image(*fields)
    return _received.setdefault(image.hash, image)


@contextmanager
def _opened(content: bytes) -> Iterator["PIL.Image.Image"]:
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


def _orientation(picture: "PIL.Image.Image") -> int:
    try:
        orientation = picture.getexif().get(_ORIENTATION)
    except Exception:  # a viewer shows a photo with malformed EXIF as it is stored
        return 1
    return orientation if isinstance(orientation, int) and orientation in _TURNS else 1


def _in_8_bits(picture: "PIL.Image.Image") -> "PIL.Image.Image":
    """Pillow 13 clips deeper greys at 255 instead of scaling them."""
    import PIL.Image

    if picture.mode[0] not in "IF":
        return picture
    deep = np.nan_to_num(np.asarray(picture))
    white = 65535 if picture.mode != "F" else 1 if deep.max() <= 1 else 255
    grey = (deep.clip(0, white) * np.float32(255 / white)).round().astype(np.uint8)
    if (transparent := picture.info.get("transparency")) is not None:
        grey[deep == transparent] = 255
    return PIL.Image.fromarray(grey)


def _on_white(picture: "PIL.Image.Image") -> "PIL.Image.Image":
    import PIL.Image

    if not picture.has_transparency_data:
        return picture.convert("RGB")
    white = PIL.Image.new("RGBA", picture.size, "white")
    return PIL.Image.alpha_composite(white, picture.convert("RGBA")).convert("RGB")
