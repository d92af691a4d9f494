"""From messages to a model call's token ids. The chat template decides the text, as it does in deployment."""

import re
from bisect import insort_left
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from tokenizers import Tokenizer

from models.errors import UserError
from rlhf.chat.control_tokens import breaker, control_tokens, drop_breaks
from rlhf.chat.messages import SYSTEM_ROLES, Message, Messages, with_all_spellings
from rlhf.chat.template import ChatTemplate, Variables

_DECODING_CONTEXT = 8  # tokens
# Qwen's templates take a user's turn that holds only these for the results of tools.
_RESULT = re.compile(r"(<tool_response>)(.*?)(</tool_response>|\Z)", re.DOTALL)


class Spelling(NamedTuple):
    """The ids that stand for a text, because the model has read and written it so."""

    text: str
    ids: np.ndarray


class Spellings:
    """One episode's."""

    def __init__(self) -> None:
        self._by_length: list[Spelling] = []

    def add(self, text: str, ids: np.ndarray) -> None:
        insort_left(self._by_length, Spelling(text, ids), key=lambda spelling: len(spelling.text))

    def start_of(self, text: str) -> Spelling | None:
        """The longest that the text begins with."""
        return next((each for each in reversed(self._by_length) if text.startswith(each.text)), None)


class Contexts:
    def __init__(self, template: ChatTemplate) -> None:
        self.template, tokenizer = template, template.tokenizer
        if not tokenizer.is_fast:
            raise UserError("model.path: agents need a fast tokenizer, which tokenizer.json holds")
        controls = control_tokens(template)
        self.broken, self._anchor = breaker(controls), next(iter(controls), "")
        self._knows_results = "<tool_response>" in template.source
        self._core = Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
        self._core.no_truncation()
        self._core.no_padding()
        drop_breaks(self._core)

    def render(self, messages: Messages, variables: Variables, trusted: Sequence[str]) -> str:
        """Control tokens stay text in what tools and users say, except in the `trusted` texts of the data."""

        def guarded(message: Message) -> Message:
            if message["role"] in ("assistant", *SYSTEM_ROLES):
                return with_all_spellings(message)
            content = message["content"]
            may_be_results = self._knows_results and message["role"] == "user" and content not in trusted
            if may_be_results and _is_tool_results(content):
                inner = _RESULT.sub(lambda result: f"{result[1]}{self.broken(result[2])}{result[3]}", content)
                return message | {"content": inner}
            starts = (each for each in trusted if message["role"] != "tool" and content.startswith(each))
            start = max(starts, key=len, default="")
            return message | {"content": start + self.broken(content[len(start) :])}

        return self.template.prompt(list(map(guarded, messages)), variables)

    def encode(self, text: str, known: Spellings, most: int) -> np.ndarray:
        """The text's ids. If it begins with a known text, they begin with that one's.

        Of a text that has far more than `most` tokens, only a start that is too long as well is tokenised.
        """
        start = known.start_of(text)
        rest, reach = text[len(start.text) :] if start else text, 8 * most  # characters
        while True:
            piece = rest[:reach]
            ids = (
                self.encode_within(piece) if start else self._core.encode(piece, add_special_tokens=False).ids
            )
            if reach >= len(rest) or len(ids) > 2 * most:
                return np.concatenate([*([start.ids] if start else []), np.array(ids, np.int32)])
            reach *= 4

    def encode_within(self, text: str) -> list[int]:
        """The ids of a text that follows another, so without the space that SentencePiece puts first."""
        return self._core.encode(self._anchor + text, add_special_tokens=False).ids[bool(self._anchor) :]

    def continuation(self, context: np.ndarray, sampled: np.ndarray) -> str:
        """The text that the sampled ids add, control tokens included."""
        end, ids = context[-_DECODING_CONTEXT:].tolist(), sampled.tolist()
        before, whole = self.decode(end), self.decode(end + ids)
        return whole[len(before) :] if whole.startswith(before) else self.decode(ids)

    def decode(self, ids: list[int], special: bool = True) -> str:
        return self._core.decode(ids, skip_special_tokens=not special)

    def shortened(self, text: Any, tokens: int) -> str:
        """The text without its middle, if it has more than so many tokens."""
        reach = 50 * tokens  # characters, so that a huge text is not tokenised whole
        ends = text if len(text) <= 2 * reach else text[:reach] + text[-reach:]
        offsets = self._core.encode(ends, add_special_tokens=False).offsets
        if len(offsets) <= tokens and ends is text:
            return text
        half = min(tokens, len(offsets)) // 2
        head, tail = (ends[: offsets[half][0]], ends[offsets[-half][0] :]) if half else ("", "")
        return f"{head}\n[...]\n{tail}"


def _is_tool_results(content: str) -> bool:
    return content.endswith("</tool_response>") and not _RESULT.sub("", content).strip()
