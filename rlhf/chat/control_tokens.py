"""Keeping what tools and users say as plain text, even where it spells a control token."""

import re
from collections.abc import Callable, Iterable
from functools import partial

from tokenizers import Tokenizer, pre_tokenizers

from rlhf.chat.template import ChatTemplate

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
