"""Keeping what tools and users say as plain text, even where it spells a control token."""

import re
from collections.abc import Callable, Iterable, Sequence
from functools import partial

from tokenizers import Tokenizer, pre_tokenizers

from rlhf.data.chat_template import ChatTemplate
from rlhf.data.messages import SYSTEM_ROLES, Message, Messages

# A noncharacter. Within a control token's text it keeps the tokenizer from matching that token.
_BREAK = "\ufdd0"


def control_tokens(template: ChatTemplate) -> list[str]:
    """The special tokens, and the other added ones that the template knows, such as Qwen's `</think>`."""
    return [
        token.content
        for token in template.tokenizer.added_tokens_decoder.values()
        if len(token.content.strip()) > 1 and (token.special or token.content in template.source)
    ]


def breaker(tokens: Iterable[str]) -> Callable[[str], str]:
    """A function that puts a break into each of these tokens in a text."""
    starts = re.compile(f"(?={'|'.join(map(re.escape, tokens)) or '(?!)'})(.)", re.DOTALL)
    return partial(starts.sub, rf"\1{_BREAK}")


def drop_breaks(tokenizer: Tokenizer) -> None:
    """From now on this tokenizer reads a broken token as its letters, and the break as nothing."""
    steps = [pre_tokenizers.Split(_BREAK, "removed"), tokenizer.pre_tokenizer]
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([step for step in steps if step is not None])


class ControlTokens:
    """Render `guarded(messages)`, and tokenise that text with `core`. It needs a fast tokenizer."""

    def __init__(self, template: ChatTemplate) -> None:
        self.texts = control_tokens(template)
        self._broken = breaker(self.texts)
        self.core = Tokenizer.from_str(template.tokenizer.backend_tokenizer.to_str())
        self.core.no_truncation()
        self.core.no_padding()
        drop_breaks(self.core)

    def guarded(self, messages: Messages, trusted: Sequence[str]) -> Messages:
        """The messages with such tokens broken, except in the `trusted` texts of the data."""

        def guard(message: Message) -> Message:
            if message["role"] in ("assistant", *SYSTEM_ROLES):
                return message
            content = message["content"]
            starts = (each for each in trusted if message["role"] != "tool" and content.startswith(each))
            start = max(starts, key=len, default="")
            return message | {"content": start + self._broken(content[len(start) :])}

        return list(map(guard, messages))
