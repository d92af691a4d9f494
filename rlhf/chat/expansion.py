"""From the tags of images in a text to the model's tokens for them, and to their spans among its ids."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from models.errors import UserError
from models.images import Image, ImageSpan, ImageSpans
from models.vision.processor import ImageProcessor
from rlhf.chat.images import TAG
from rlhf.chat.plain import MAX_CHARACTERS
from rlhf.chat.template import Text


class Expanded(NamedTuple):
    text: Text
    token_id: int = 0  # of the placeholder
    # Each image, with which of the text's placeholders are its own. The data may spell others.
    images: Sequence[tuple[Image, range]] = ()

    def spans(self, ids: Sequence[int], start: int = 0) -> ImageSpans:
        """Of the images that lie whole in the ids of the text or of its start, if those begin at `start`."""
        if not self.images:
            return ()
        places = (start + np.flatnonzero(np.equal(ids, self.token_id))).tolist()
        return tuple(
            ImageSpan(image, places[own[0]], places[own[-1]] + 1 - places[own[0]])
            for image, own in self.images
            if own.stop <= len(places)
        )


def expanded(
    text: Text, images: Mapping[str, Image], processor: ImageProcessor | None, tokenizer: Any
) -> Expanded:
    """The chat template has written the model's marker before each tag. The image's tokens replace both."""
    if not (processor and images):
        return Expanded(text)
    placeholder = tokenizer.convert_ids_to_tokens(processor.token_id)
    pieces, places, growth = [], [], [(0, 0)]  # by how much the text has grown, from each character on
    done = count = 0
    for tag in (each for each in TAG.finditer(text.text) if each[1] in images):
        before = text.text[done : tag.start()]
        if not before.endswith(marker := processor.marker):
            continue
        tokens = processor.expand(image := images[tag[1]])
        if not placeholder or placeholder not in tokens:
            raise UserError(
                f"the tokenizer of model.path lacks the model's image token, {processor.token_id}"
            )
        first = count + (before := before.removesuffix(marker)).count(placeholder)
        places.append((image, own := range(first, first + tokens.count(placeholder))))
        pieces += [before, tokens]
        done, count = tag.end(), own.stop
        growth.append((done, growth[-1][1] + len(tokens) - len(marker) - len(tag[0])))
        if growth[-1][1] > MAX_CHARACTERS:
            raise UserError(f"the images have more than {count:,} tokens; see model.image_processor")

    def moved(at: int) -> int:
        return at + next(by for start, by in reversed(growth) if start <= at)

    trained = [(moved(start), moved(stop)) for start, stop in text.trained]
    whole = replace(text, text="".join(pieces) + text.text[done:], trained=trained)
    return Expanded(whole, processor.token_id, places)
