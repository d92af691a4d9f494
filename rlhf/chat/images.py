"""Images in conversations: from every form in which they are given, and back to those that users get.

A message's content is always text. An image stands in it as a tag that holds its hash, so whatever compares
messages or texts also tells their images apart. The records are kept beside the messages.
"""

import copyreg
import io
import re
import sys
import time
from base64 import b64decode, b64encode
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any
from urllib.parse import unquote, unquote_to_bytes

from models import pixels
from models.errors import UserError, naming
from models.files import storage
from models.images import MAX_PIXELS, Image, ImageSpan, hash_of
from models.vision.families import VISION_FAMILIES
from models.vision.processor import ImageProcessor
from rlhf.chat.messages import Message, Messages
from rlhf.secrets import masked

TAG = re.compile(r"<image:([0-9a-f]{64})>")
UNSHOWN = "[image]"  # in the place of an image, for a reader that cannot see it
MAX_FILE_BYTES = 128 << 20
MAX_IMAGES = 1000  # of a row, or of an episode
FETCH_S = 60
_PARTS = ("image", "image_url", "input_image")
# Where a part, or an entry of a column, has its image: the first of these that is not null.
_FIELDS = ("bytes", "image", "image_url", "source", "data", "base64", "url", "path")
_OPTIONS = ("min_pixels", "max_pixels")
_BASE64_STARTS = ("iVBORw0KGgo", "/9j/4", "/9j/2", "R0lGOD", "UklGR")  # of PNG, JPEG, GIF and WebP
# Also of formats that are not read, and within other text, so that those are refused and not passed over.
_FILE_NAME = re.compile(
    r"\.(png|jpe?g|jfif|webp|gif|bmp|tiff?|avif|p[bgp]m|hei[cf]|jxl|jp2|svg|dcm)(?![\w-])", re.IGNORECASE
)
_WEB, _STORES = ("http://", "https://"), ("s3://", "s3a://", "gs://", "gcs://", "az://", "abfs://")


@dataclass(frozen=True)
class ImageRules:
    """Which images a run takes."""

    processor: ImageProcessor | None = None  # a model that reads text alone has none
    max_pixels: int = MAX_PIXELS
    allow_urls: bool = False
    needs_processor: bool = True  # false where no model reads the prompts


class ImageReader:
    """Turns the images of one row or one episode into tags, and keeps their records."""

    def __init__(self, rules: ImageRules, folders: Sequence[Path] = (), known: Iterable[Image] = ()) -> None:
        """A relative path is looked for in each of `folders`. Without any, no text is taken for a path."""
        self.rules, self._folders = rules, folders
        self.images = {image.hash: image for image in known}
        self._fetched: dict[str, bytes] = {}

    def read(self, given: Any) -> Image:
        """The record of a content part, bytes, a Pillow image, a URL or a path."""
        rules = self.rules
        options: dict[str, Any] = {}
        if rules.needs_processor and not rules.processor:
            raise UserError(
                "there is an image, and model.path is read as a model of text alone. Images need a folder "
                f"with its processor's files, and one of the types {', '.join(VISION_FAMILIES)}"
            )
        for _ in range(3):  # as in {"image_url": {"url": ...}}
            if isinstance(given, Mapping):
                options |= _options_of(given)
                given = _image_in(given)
        if isinstance(given, Image):
            return self.images.setdefault(given.hash, given)
        path = self._path_of(given)
        with naming(str(path) if path else masked(given)[:200] if _is_url(given) else "an image"):
            content = _read_file(path) if path else self._bytes_of(given)
            if not (image := self.images.get(hash_of(content, options))):
                if len(self.images) >= MAX_IMAGES:
                    raise UserError(f"a row or an episode may have at most {MAX_IMAGES:,} images")
                image = Image.of(content, options, rules.max_pixels, path)
                if rules.processor:
                    rules.processor.expand(image)  # it refuses some shapes
        return self.images.setdefault(image.hash, image)

    def text_of(self, parts: Sequence[Any]) -> str:
        """The text of content parts, with a tag for each image."""
        for part in (part for part in parts if not (is_text_part(part) or is_image(part))):
            raise UserError(f"a content part must be text or an image, not {part!r:.80}")
        return "".join(part["text"] if is_text_part(part) else tag_of(self.read(part)) for part in parts)

    def tagged(self, messages: Any) -> Any:
        """An agent's messages with tags for their images. What is no such message stays, to be refused."""
        return list(map(self._tagged, messages)) if isinstance(messages, list | tuple) else messages

    def _tagged(self, message: Any) -> Any:
        content = message.get("content") if isinstance(message, Mapping) else None
        if not has_image(content):
            return message
        require_no_reply(message.get("role"))
        with naming("messages"):
            return {**message, "content": self.text_of(message["content"])}

    def _path_of(self, given: Any) -> Path | None:
        is_name = isinstance(given, str) and not (
            _is_url(given) or given.startswith(("data:", *_BASE64_STARTS))
        )
        if not (is_name or isinstance(given, Path)):
            return None
        if is_name and not self._folders:
            raise UserError(f"an image must be a data: URL here, and no path is opened: {given!r:.80}")
        try:
            names = [Path(each).expanduser() for each in _spellings(str(given).strip())]
            places = [(folder / name).absolute() for name in names for folder in self._folders or [Path()]]
            return next(filter(Path.is_file, places))
        except (StopIteration, OSError, RuntimeError):
            folders = " or ".join(dict.fromkeys(str(folder.absolute()) for folder in self._folders))
            place = f" in {folders}" if folders and not str(given).startswith(("/", "~", "file://")) else ""
            raise UserError(f"there is no image file {str(given)!r:.300}{place}") from None

    def _bytes_of(self, given: Any) -> bytes:
        if _is_url(given):
            if not self.rules.allow_urls:
                raise UserError("the image is a URL. To have it fetched, set data.allow_image_urls=true")
            if given not in self._fetched:
                self._fetched[given] = _fetch(given)
            return self._fetched[given]
        if is_pillow_image(given):
            return _saved(given, self.rules.max_pixels)
        if not isinstance(given, str | bytes | bytearray):
            raise UserError(f"it must be bytes, a path, a URL or a Pillow image, not {given!r:.80}")
        _require_small(len(given))
        return _from_data_url(given) if isinstance(given, str) else bytes(given)


def tag_of(image: Image) -> str:
    return f"<image:{image.hash}>"


def is_text_part(part: Any) -> bool:
    return isinstance(part, Mapping) and isinstance(part.get("text"), str) and not is_image_part(part)


def is_image_part(part: Any) -> bool:
    return isinstance(part, Mapping) and part.get("type") in _PARTS


def is_pillow_image(value: Any) -> bool:
    return "PIL.Image" in sys.modules and isinstance(value, sys.modules["PIL.Image"].Image)


def is_image(value: Any) -> bool:
    """Whether it is a Pillow image, a record, or a content part for an image."""
    return is_pillow_image(value) or is_image_part(value) or isinstance(value, Image)


def is_encoded_image(value: Any) -> bool:
    """Whether it is the `data:` URL of an image, or a PNG or a JPEG in base64, as a server sends one."""
    return (
        isinstance(value, str)
        and value.startswith(("data:image/", *_BASE64_STARTS[:3]))
        and not value.startswith("data:image/svg")
    )


def has_image(content: Any) -> bool:
    """Whether it is a list of content parts, of which one is an image."""
    return isinstance(content, list | tuple) and any(map(is_image, content))


def is_empty_part(part: Mapping[str, Any]) -> bool:
    """Whether it only marks the place of an image, as TRL's `{"type": "image"}` does."""
    return part["type"] == "image" and all(part.get(name) is None for name in _FIELDS)


def looks_like_image(value: Any) -> bool:
    """False for what another column of that name may hold, such as a container's `python:3.12`."""
    if isinstance(value, str):
        starts = "data:", "file://", *_WEB, *_STORES, *_BASE64_STARTS
        return value.startswith(starts) or bool(_FILE_NAME.search(value))
    if isinstance(value, Mapping):
        return any(name in value for name in _FIELDS)
    return not isinstance(value, int | float)


def require_no_reply(role: Any) -> None:
    if role == "assistant":
        raise UserError("an assistant's message has an image, and a model can write only text")


def images_in(messages: Messages, images: Mapping[str, Image]) -> tuple[Image, ...]:
    """The images that these messages show, each once and in their order."""
    hashes = (each for message in messages for each in TAG.findall(message["content"])) if images else ()
    return tuple(images[each] for each in dict.fromkeys(hashes) if each in images)


def without_tags(messages: Messages) -> Messages:
    """The messages for a reader of text alone."""
    return [message | {"content": TAG.sub(UNSHOWN, message["content"])} for message in messages]


def parts_of(text: str, image_part: Callable[[str], dict[str, Any]]) -> list[dict[str, Any]]:
    """A text as content parts. `image_part` gives the one for an image's hash."""
    parts: list[dict[str, Any]] = []
    for at, piece in enumerate(TAG.split(text)):
        parts += [image_part(piece)] if at % 2 else [{"type": "text", "text": piece}] if piece else []
    return parts or [{"type": "text", "text": ""}]


def with_parts(messages: Messages, images: Mapping[str, Image]) -> Messages:
    """The messages as TRL has them beside images: every content is a list of parts, with the records."""

    def image_part(hash: str) -> dict[str, Any]:
        return (
            {"type": "image", "image": images[hash]} if hash in images else {"type": "text", "text": UNSHOWN}
        )

    return [message | {"content": parts_of(message["content"], image_part)} for message in messages]


def with_data_urls(messages: Messages, images: Mapping[str, Image]) -> Messages:
    """The messages as OpenAI's clients take them."""

    def image_part(hash: str) -> dict[str, Any]:
        url = data_url(image := images[hash])
        return {"type": "image_url", "image_url": {"url": url}, **dict(image.options)}

    def converted(message: Message) -> Message:
        has_any = images_in([message], images)
        return message | {"content": parts_of(message["content"], image_part)} if has_any else message

    return list(map(converted, messages))


def with_images_as[Shown](value: Any, shown: Callable[[Image], Shown]) -> Any:
    """A copy of lists and dicts with each record replaced. Equal records give one object."""
    made: dict[Image, Shown] = {}

    def converted(each: Any) -> Any:
        if isinstance(each, Image):
            return made[each] if each in made else made.setdefault(each, shown(each))
        if isinstance(each, dict):
            return {name: converted(member) for name, member in each.items()}
        return list(map(converted, each)) if isinstance(each, list) else each

    return converted(value)


@lru_cache(maxsize=8)  # so that a group's episodes share one text
def data_url(image: Image) -> str:
    content = image.read()
    return f"data:{pixels.media_type(content)};base64,{b64encode(content).decode()}"


def _is_url(given: Any) -> bool:
    return isinstance(given, str) and storage.is_url(given[:100])


def _spellings(path: str) -> list[str]:
    """The path as it is, and as Windows or a `file://` URL may mean it."""
    name = path.removeprefix("file://")
    return [name, name.replace("\\", "/") if name == path else unquote(name)]


def _options_of(given: Mapping[str, Any]) -> dict[str, int]:
    if any(given.get(name) is not None for name in ("resized_width", "resized_height")):
        raise UserError("an image's resized_width and resized_height are not supported; give it max_pixels")
    options = {name: given[name] for name in _OPTIONS if given.get(name) is not None}
    for name, value in options.items():
        if isinstance(value, bool) or not isinstance(value, int | float) or not 1 <= value < 2**53:
            raise UserError(f"an image's {name} must be a number above 0, not {value!r:.40}")
    return {name: int(value) for name, value in options.items()}


def _image_in(given: Mapping[str, Any]) -> Any:
    name = next((name for name in _FIELDS if given.get(name) is not None), None)
    if name is None:
        raise UserError(f"an image needs one of {', '.join(_FIELDS)}, and has {list(given)!r:.120}")
    value = given[name]
    is_base64 = (
        name in ("bytes", "data", "base64") and isinstance(value, str) and not value.startswith("data:")
    )
    return f"data:;base64,{value}" if is_base64 else value


def _from_data_url(text: str) -> bytes:
    head, _, body = text.partition(",") if text.startswith("data:") else (";base64", "", text)
    try:
        content = unquote_to_bytes(body)
        return b64decode(content + b"==", altchars=b"-_") if head.endswith(";base64") else content
    except ValueError as error:
        raise UserError(f"its base64 is broken: {error}") from None


def _saved(picture: Any, max_pixels: int) -> bytes:
    """A Pillow image as a PNG of what a viewer would show."""
    pixels.require_within(picture.size, max_pixels)
    file = io.BytesIO()
    try:
        pixels.as_shown(picture).save(file, "PNG", compress_level=1)
    except Exception as error:  # it may only now read its file, and each decoder has errors of its own
        raise UserError(f"the image is broken: {error}") from None
    return file.getvalue()


def _require_small(size: int) -> None:
    if size > MAX_FILE_BYTES:
        raise UserError(f"the image has more than {MAX_FILE_BYTES >> 20} MiB")


def _read_file(path: Path) -> bytes:
    try:
        with storage.client_errors_as_os_errors():
            _require_small(path.stat().st_size)
            return path.read_bytes()
    except OSError as error:
        raise UserError(f"cannot read the image: {error.strerror or error}") from None


def _fetch(url: str) -> bytes:
    if not url.lower().startswith(_WEB):
        if not url.startswith(_STORES) or "::" in url:  # others reach this disk
            raise UserError("an image's URL must be of HTTP, or of S3, GCS or Azure")
        return _read_file(storage.path_of(url, "data.allow_image_urls"))
    import httpx

    content, deadline = bytearray(), time.monotonic() + FETCH_S
    try:
        with httpx.stream("GET", url, timeout=FETCH_S, follow_redirects=True) as response:
            if not response.is_success:
                raise UserError(f"cannot fetch the image: HTTP {response.status_code}")
            for chunk in response.iter_bytes():
                content += chunk
                _require_small(len(content))
                if time.monotonic() > deadline:
                    raise UserError(f"cannot fetch the image within {FETCH_S} s")
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        raise UserError(f"cannot fetch the image: {error!r:.200}") from None
    return bytes(content)


def _image(*fields: Any) -> Image:
    return Image.received(*fields)


def _span(*fields: Any) -> ImageSpan:
    return ImageSpan(*fields)


# In an agent's process `models` may be a package of the user's, where pickle would not find these classes.
copyreg.pickle(Image, lambda image: (_image, image.fields()))
copyreg.pickle(ImageSpan, lambda span: (_span, tuple(span)))
