"""A row's images: those in its messages, and those of its column of images, each in its place."""

import re
from collections.abc import Sequence
from functools import cache
from itertools import chain
from pathlib import Path
from typing import Any

from models.errors import UserError
from models.images import Image
from models.vision import Vision
from rlhf import console
from rlhf.chat.images import (
    TAG,
    ImageReader,
    ImageRules,
    is_empty_part,
    is_image_part,
    looks_like_image,
    tag_of,
)
from rlhf.chat.messages import Content, Messages
from rlhf.chat.plain import from_json
from rlhf.config.data import DataSettings
from rlhf.data.columns import Row, find, is_blank, require, spelling

_TRLS_PLACE = "<image:next>"  # what the part {"type": "image"} becomes, until it gets its image
_VERLS_PLACE = "<image>"
_WORKING_FOLDER = Path()


def rules_of(settings: DataSettings, vision: Vision | None) -> ImageRules:
    processor = vision.processor if vision else None
    return ImageRules(processor, settings.max_image_pixels, settings.allow_image_urls)


class RowImages(ImageReader):
    """`folder` is that of the row's file. `row` has records in its column of images, once they are placed."""

    def __init__(self, row: Row, folder: Path, settings: DataSettings, rules: ImageRules) -> None:
        super().__init__(rules, (folder, _WORKING_FOLDER))
        self.row, self._key = row, settings.image_key

    def text_of_part(self, part: Any) -> str:
        return _TRLS_PLACE if is_image_part(part) and is_empty_part(part) else tag_of(self.read(part))

    def placed(self, prompt: Content, responses: Sequence[Content] = ()) -> tuple[Content, list[Content]]:
        """The prompt and each response, with the column's images in the places that they mark.

        If they mark none, the images go in front of the first user's message.
        """
        messages = chain(_messages(prompt), *map(_messages, responses))
        said = "".join([each["content"] for each in messages if each["role"] != "assistant"])
        if "<video>" in said and find(self.row, "videos", None):
            raise UserError("the column 'videos' has a video, and only images can be shown; remove the row")
        place = _TRLS_PLACE if _TRLS_PLACE in said else _VERLS_PLACE
        images = self._of_column(is_expected=place in said)
        for tag in TAG.finditer(said):
            if tag[1] not in self.images:
                raise UserError(
                    f"a message has {tag[0]}, as in a run's saved samples, and the row lacks that image. "
                    f"Write {_VERLS_PLACE} there, and give the image in the column 'images'"
                )
        if not images and place == _VERLS_PLACE:
            return prompt, list(responses)
        if isinstance(prompt, str):
            raise UserError(
                "only a chat template can show an image, and the prompt is text. Set data.as_chat=true"
            )
        if place not in said:
            first = next((at for at, each in enumerate(prompt) if each["role"] == "user"), None)
            if first is None:
                raise UserError(
                    f"the prompt has no user's message for its images. Mark their places by {place}"
                )
            tags = "".join(each for each in map(tag_of, images) if each not in said)
            opening = prompt[first] | {"content": tags + prompt[first]["content"]}
            return [*prompt[:first], opening, *prompt[first + 1 :]], list(responses)
        conversations = [_messages(prompt) + _messages(each) for each in responses or [""]]
        filled = [_filled(each, place, images) for each in conversations]
        start = len(prompt)
        rests = [x if isinstance(x, str) else own[start:] for x, own in zip(responses, filled, strict=False)]
        return filled[0][:start], rests

    def _of_column(self, is_expected: bool) -> list[Image]:
        if self._key is None:
            return []
        if is_named := self._key != "auto":
            require(self.row, self._key, "data.image_key")
        for name in [self._key] if is_named else ("images", "image"):
            if not is_blank(value := find(self.row, name, None)) and (given := _listed(value)):
                break
        else:
            return []
        if not (is_named or is_expected or any(map(looks_like_image, given))):
            if self.rules.processor:
                _warn_of_unread(name)
            return []
        try:
            images = list(map(self.read, given))
        except UserError as error:
            cure = "" if self.rules.processor else ". To leave the column unread, set data.image_key=null"
            raise UserError(f"the column {name!r}: {error}{cure}") from None
        is_list = isinstance(_parsed(value), list | tuple)
        self.row = _with_column(self.row, name, images if is_list else images[0])
        return images


@cache
def _warn_of_unread(column: str) -> None:
    console.warn(
        f"the column {column!r} has values that do not look like images, and the model is not shown those. "
        f"Set data.image_key={column} if they are images, and data.image_key=null if none is"
    )


def _messages(content: Content) -> Messages:
    return [] if isinstance(content, str) else content


def _parsed(value: Any) -> Any:
    return from_json(value) if isinstance(value, str) and value.lstrip().startswith(("[", "{")) else value


def _listed(value: Any) -> list[Any]:
    value = _parsed(value)
    return list(map(_parsed, value)) if isinstance(value, list | tuple) else [value]


def _with_column(row: Row, name: str, value: Any) -> Row:
    """A copy in which the column that `find` finds has this value."""
    if key := spelling(name, tuple(row)):
        return type(row)(row | {key: value})
    head, _, rest = name.partition(".")
    return _with_column(row, head, _with_column(from_json(find(row, head)), rest, value))


def _filled(messages: Messages, place: str, images: list[Image]) -> Messages:
    count = sum(each["content"].count(place) for each in messages if each["role"] != "assistant")
    if count != len(images):
        what = "parts of the type image" if place == _TRLS_PLACE else f"times {place}"
        raise UserError(
            f"the messages have {count} {what}, and the row has {len(images)} images (data.image_key)"
        )
    tags = map(tag_of, images)
    return [
        x if x["role"] == "assistant" else x | {"content": re.sub(place, lambda _: next(tags), x["content"])}
        for x in messages
    ]
