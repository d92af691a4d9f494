"""One image, and its place among tokens. Processes without torch need both."""

import hashlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple
from weakref import WeakValueDictionary

import numpy as np

from models import pixels
from models.errors import UserError

if TYPE_CHECKING:
    import PIL.Image

MAX_PIXELS = 64_000_000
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
    source: bytes | Path | Callable[[], bytes] = field(default=b"", compare=False, repr=False)

    @staticmethod
    def of(
        content: bytes,
        options: Mapping[str, int] = {},
        max_pixels: int = MAX_PIXELS,
        path: Path | None = None,
    ) -> "Image":
        """The image in a file's bytes. With that file's `path`, it does not hold them."""
        width, height = pixels.measured(content, max_pixels)
        return Image(
            hash_of(content, options), width, height, tuple(sorted(options.items())), path or content
        )

    @staticmethod
    def received(*fields: Any) -> "Image":
        """The image with these `fields`, or the one of its hash that has arrived before."""
        image = Image(*fields)
        return _received.setdefault(image.hash, image)

    def fields(self) -> tuple[Any, ...]:
        return self.hash, self.width, self.height, self.options, self.read()

    def read(self) -> bytes:
        """The file's bytes."""
        if not isinstance(self.source, Path):
            return self.source if isinstance(self.source, bytes) else self.source()
        try:
            content = self.source.read_bytes()
        except OSError as error:
            raise UserError(f"cannot read the image {self.source} any more: {error.strerror}") from None
        if hash_of(content, dict(self.options)) != self.hash:
            raise UserError(f"the image {self.source} has changed since the data was read")
        return content

    def open(self) -> "PIL.Image.Image":
        """Its RGB pixels as a viewer shows them: upright, on white, and the first frame of several."""
        return pixels.decoded(self.read())

    def __reduce__(self) -> tuple[Any, ...]:
        return Image.received, self.fields()

    def __deepcopy__(self, memo: object) -> "Image":
        return self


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


def hash_of(content: bytes, options: Mapping[str, int]) -> str:
    digest = hashlib.sha256(content)
    digest.update(repr(tuple(sorted(options.items()))).encode())
    return digest.hexdigest()
