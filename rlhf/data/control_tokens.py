"""Keeping what tools and users say as plain text, even where it spells a control token."""

import re
from collections.abc import Sequence

from tokenizers import Tokenizer, pre_tokenizers

from rlhf.data.chat_template import ChatTemplate
from rlhf.data.messages import SYSTEM_ROLES, Message, Messages

# A noncharacter. Within a control token's text it keeps the tokenizer from matching that token.
_BREAK = "\ufdd0"


class ControlTokens:
    """Render `guarded(messages)`, and tokenise that text with `core`. It needs a fast tokenizer."""

    def __init__(self, template: ChatTemplate) -> None:
        tokenizer = template.tokenizer
        # Not all control tokens are special ones: Qwen's </think> is not.
        self.texts = [
            token.content
            for token in tokenizer.added_tokens_decoder.values()
            if len(token.content.strip()) > 1 and (token.special or token.content in template.source)
        ]
        self._start = re.compile(f"(?={'|'.join(map(re.escape, self.texts)) or '(?!)'})(.)", re.S)
        self.core = Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
        self.core.no_truncation()
        self.core.no_padding()
        steps = [pre_tokenizers.Split(_BREAK, "removed"), self.core.pre_tokenizer]
        self.core.pre_tokenizer = pre_tokenizers.Sequence([step for step in steps if step is not None])

    def guarded(self, messages: Messages, trusted: Sequence[str]) -> Messages:
        """The messages with such tokens broken, except in the `trusted` texts of the data."""

        def guard(message: Message) -> Message:
            if message["role"] in ("assistant", *SYSTEM_ROLES):
                return message
            content = message["content"]
            starts = (each for each in trusted if message["role"] != "tool" and content.startswith(each))
            start = max(starts, key=len, default="")
            return message | {"content": start + self._start.sub(rf"\1{_BREAK}", content[len(start) :])}

        return list(map(guard, messages))
