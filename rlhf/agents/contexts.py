"""From messages to a model call's token ids. The chat template decides the text, as it does in deployment."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from models.errors import UserError
from rlhf.agents.messages import with_all_spellings
from rlhf.data.chat_template import ChatTemplate, Variables
from rlhf.data.control_tokens import ControlTokens
from rlhf.data.messages import Messages

_DECODING_CONTEXT = 8  # tokens


class Spelling(NamedTuple):
    """The ids that stand for a text, because the model has read and written it so."""

    text: str
    ids: list[int]


class Contexts:
    def __init__(self, template: ChatTemplate) -> None:
        self.template, tokenizer = template, template.tokenizer
        if not tokenizer.is_fast:
            raise UserError("model.path: agents need a fast tokenizer, which tokenizer.json holds")
        self._controls = ControlTokens(template)
        self._core, self._anchor = self._controls.core, next(iter(self._controls.texts), "")

    def render(self, messages: Messages, variables: Variables, trusted: Sequence[str]) -> str:
        """Control tokens stay text in what tools and users say, except in the `trusted` texts of the data."""
        spelt = [with_all_spellings(each) if each["role"] == "assistant" else each for each in messages]
        return self.template.prompt(self._controls.guarded(spelt, trusted), variables)

    def encode(self, text: str, known: Iterable[Spelling] = ()) -> list[int]:
        """The text's ids. If it begins with a known text, they begin with that one's."""
        start = max((each for each in known if text.startswith(each.text)), key=_length, default=None)
        if start is None:
            return self._core.encode(text, add_special_tokens=False).ids
        # Behind a token, since SentencePiece puts a space before the start of a text.
        rest = self._core.encode(self._anchor + text[len(start.text) :], add_special_tokens=False).ids
        return start.ids + rest[bool(self._anchor) :]

    def continuation(self, context: list[int], sampled: list[int]) -> str:
        """The text that the sampled ids add, control tokens included."""
        end = context[-_DECODING_CONTEXT:]
        before, whole = self.decode(end), self.decode(end + sampled)
        return whole[len(before) :] if whole.startswith(before) else self.decode(sampled)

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


def _length(spelling: Spelling) -> int:
    return len(spelling.text)
