"""The one way from conversations to tokens and back, for prompts, agents, SFT, DPO and reward models."""

from collections.abc import Iterator, Mapping, Sequence
from copy import deepcopy
from datetime import datetime
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from models.errors import UserError
from models.images import Image, ImageSpans
from models.vision.processor import ImageProcessor
from rlhf.chat.control_tokens import BREAK, Guard, drop_breaks
from rlhf.chat.decoding import continuation
from rlhf.chat.expansion import Expanded, expanded
from rlhf.chat.formats import Format
from rlhf.chat.messages import Content, joined
from rlhf.chat.template import ChatTemplate, Text
from rlhf.chat.turn_ends import TurnEnds
from rlhf.chat.turns import trained_texts


class Tokens(NamedTuple):
    ids: list[int]
    mask: list[bool]  # which of them are trained; empty if none is meant to be
    images: ImageSpans = ()


class Renderer:
    """A tokenizer with its chat template. `prompt`, `trained` and `scored` write texts, which `encode` reads.

        asked = [{"role": "user", "content": "2+2?"}]
        renderer.prompt(asked)         # <user>2+2?<assistant>
        renderer.trained(asked, "4")   # <user>2+2?<assistant>4<end>, of which 4<end> is trained
        renderer.scored(asked, "4")    # <user>2+2?<assistant>4<end>

    A prompt that is a string gets no template. `format.parse` leads back from a reply to a message, and
    `guard` keeps control tokens out of what tools, users and the policy have written.
    """

    def __init__(
        self,
        tokenizer: Any,
        variables: Mapping[str, Any] = {},
        now: datetime | None = None,
        format: str | None = None,
        stop_ids: Sequence[int] = (),
        processor: ImageProcessor | None = None,
    ) -> None:
        """`variables` is `data.chat_template_kwargs`, `format` is `agent.format`, `now` the date."""
        self.tokenizer, self.stop_ids, self.processor = tokenizer, stop_ids, processor
        self.template = ChatTemplate(tokenizer, variables, now, processor.marker if processor else "")
        self.ends = TurnEnds(self.template)
        stops = filter(None, map(tokenizer.convert_ids_to_tokens, stop_ids))
        self.format = Format(self.template, format, list(stops))

    @cached_property
    def guard(self) -> Guard:
        return Guard(self.template)

    def prompt(self, prompt: Content, variables: Mapping[str, Any] = {}) -> Text:
        """What the model continues."""
        if isinstance(prompt, str):
            return Text(prompt, is_plain=True)
        return Text(self.template.prompt(prompt, variables))

    def trained(self, prompt: Content, response: Content, variables: Mapping[str, Any] = {}) -> list[Text]:
        """The texts that teach a model this response: one, or several if the template rewrites turns."""
        if not isinstance(prompt, str):
            return trained_texts(prompt, response, variables, self.template, self.ends)
        if self.tokenizer.eos_token_id is None:
            raise UserError("a text response must end in EOS, and the tokenizer of model.path has none")
        text = f"{prompt}{response}"
        return [Text(text, [(len(prompt), len(text))], is_plain=True)]

    def scored(self, prompt: Content, response: Content, variables: Mapping[str, Any] = {}) -> Text:
        """What a reward model reads. Plain text reaches it without an end token."""
        if isinstance(prompt, str):
            return Text(f"{prompt}{response}", is_plain=True)
        return Text(self.template.render(joined(prompt, response), variables))

    def expand(self, text: Text, images: Mapping[str, Image]) -> Expanded:
        """The text with the tokens of these images in the place of their tags."""
        return expanded(text, images, self.processor, self.tokenizer)

    def encode(self, texts: Sequence[Text], images: Mapping[str, Image] = {}) -> list[Tokens]:
        """Each text is tokenised as a whole, and a token is trained if any of its characters is."""
        if images:
            whole = [self.expand(each, images) for each in texts]
            tokens = self.encode([each.text for each in whole])
            return [x._replace(images=each.spans(x.ids)) for x, each in zip(tokens, whole, strict=True)]
        tokenizer, start = self._tokenizer_for(*(each.text for each in texts)), self.tokenizer.bos_token
        # What a chat template wrote has its special tokens already.
        kinds = [each.is_plain and not (start and each.text.startswith(start)) for each in texts]
        masked, encoded = any(each.trained for each in texts), {}
        if masked and not tokenizer.is_fast:
            raise UserError("the tokenizer of model.path cannot place its tokens; it needs tokenizer.json")
        for special in set(kinds):
            own = [each for each, kind in zip(texts, kinds, strict=True) if kind == special]
            encoded[special] = (self._with_masks if masked else _without_masks)(tokenizer, own, special)
        return [next(encoded[kind]) for kind in kinds]

    def _with_masks(self, tokenizer: Any, texts: list[Text], special: bool) -> Iterator[Tokens]:
        options = {"return_offsets_mapping": True, "return_attention_mask": False, "verbose": False}
        output = tokenizer([each.text for each in texts], add_special_tokens=special, **options)
        return map(self._masked, texts, output["input_ids"], output["offset_mapping"])

    def _masked(self, text: Text, ids: list[int], offsets: list[tuple[int, int]]) -> Tokens:
        starts, stops = np.reshape(offsets, (-1, 2)).T
        mask = np.any([(stops > start) & (starts < stop) for start, stop in text.trained], axis=0).tolist()
        if text.is_plain:  # no template has ended it
            last = len(ids) - (ids[-1:] == [self.tokenizer.eos_token_id])
            ids, mask = [*ids[:last], self.tokenizer.eos_token_id], [*mask[:last], True]
            mask[0] &= text.trained[0][0] > 0  # without a prompt, nothing predicts the first token
        return Tokens(ids, mask)

    def encode_part(self, text: str, follows: bool = True) -> list[int]:
        """The ids of a template's text. One that `follows` another lacks SentencePiece's leading space."""
        anchor = next(iter(self.guard.tokens), "") * follows
        return self._encoding(anchor + text).ids[bool(anchor) :]

    def decode(self, context: np.ndarray, sampled: np.ndarray) -> str:
        """The text that the sampled ids add to their context, control tokens included."""
        return continuation(self.tokenizer, context, sampled.tolist(), special=True)

    def shortened(self, text: str, tokens: int) -> str:
        """The text without its middle, if it has more than so many tokens."""
        reach = 50 * tokens  # characters, so that a huge text is not tokenised whole
        ends = text if len(text) <= 2 * reach else text[:reach] + text[-reach:]
        offsets = self._encoding(ends).offsets
        if len(offsets) <= tokens and ends is text:
            return text
        half = min(tokens, len(offsets)) // 2
        head, tail = (ends[: offsets[half][0]], ends[offsets[-half][0] :]) if half else ("", "")
        return f"{head}\n[...]\n{tail}"

    def _encoding(self, text: str) -> Any:
        """By the fast tokenizer itself, which several threads may call at once."""
        return self._tokenizer_for(text).backend_tokenizer.encode(text, add_special_tokens=False)

    def _tokenizer_for(self, *texts: str) -> Any:
        is_guarded = self.tokenizer.is_fast and any(BREAK in text for text in texts)
        return self._unbreaking if is_guarded else self.tokenizer

    @cached_property
    def _unbreaking(self) -> Any:
        """A copy that can read guarded text. The tokenizer stays as it is, since it may be exported."""
        drop_breaks((copy := deepcopy(self.tokenizer)).backend_tokenizer)
        return copy


def _without_masks(tokenizer: Any, texts: list[Text], special: bool) -> Iterator[Tokens]:
    strings = [each.text for each in texts]
    if not tokenizer.is_fast:
        output = tokenizer(strings, add_special_tokens=special, verbose=False)
        return (Tokens(ids, []) for ids in output["input_ids"])
    # transformers 5.17 always works out the tokens' offsets, which is slow. Its call only resets the backend,
    # which tokenizer.json or an earlier call may have told to truncate or to pad.
    tokenizer("")
    encodings = tokenizer.backend_tokenizer.encode_batch_fast(strings, add_special_tokens=special)
    return (Tokens(each.ids, []) for each in encodings)
