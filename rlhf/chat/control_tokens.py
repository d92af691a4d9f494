"""Keeping what tools, users and the policy say as plain text, even where it spells a control token."""

import re
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property, partial

from tokenizers import Tokenizer, pre_tokenizers

from rlhf.chat.messages import SYSTEM_ROLES, Message
from rlhf.chat.template import ANSWER, QUESTION, ChatTemplate

# A noncharacter. Within a control token's text it keeps the tokenizer from matching that token.
BREAK = "\ufdd0"
# Qwen's templates take a user's turn that holds only these for the results of tools.
_RESULT = re.compile(r"(<tool_response>)(.*?)(</tool_response>|\Z)", re.DOTALL)


class Guard:
    """Control tokens are the special ones, and other added ones that the template knows, like `</think>`."""

    def __init__(self, template: ChatTemplate) -> None:
        self._template = template
        self.tokens = {  # with whether each is special
            token.content: token.special
            for token in template.tokenizer.added_tokens_decoder.values()
            if len(token.content.strip()) > 1 and (token.special or token.content in template.source)
        }
        self.text = _breaker(self.tokens)

    @cached_property
    def reply(self) -> Callable[[str], str]:
        """As `text`, but only for tokens that begin or end turns: a reply may use tags such as `</think>`."""
        dialogue = self._template.tried([QUESTION, ANSWER, QUESTION])
        return _breaker(token for token, is_special in self.tokens.items() if is_special or token in dialogue)

    def message(self, message: Message, trusted: Sequence[str]) -> Message:
        """A tool's or a user's message as plain text, but for a start that is one of the `trusted` texts."""
        role, content = message["role"], message["content"]
        if role in ("assistant", *SYSTEM_ROLES):
            return message
        if role == "user" and content not in trusted and self._is_tool_results(content):
            inner = _RESULT.sub(lambda result: f"{result[1]}{self.text(result[2])}{result[3]}", content)
            return message | {"content": inner}
        start = max(
            (each for each in trusted if role != "tool" and content.startswith(each)), key=len, default=""
        )
        return message | {"content": start + self.text(content[len(start) :])}

    def _is_tool_results(self, content: str) -> bool:
        has_tags = content.endswith("</tool_response>") and "<tool_response>" in self._template.source
        return has_tags and not _RESULT.sub("", content).strip()


def _breaker(tokens: Iterable[str]) -> Callable[[str], str]:
    """A function that puts a break into each of these tokens in a text."""
    if not (tokens := list(tokens)):
        return str
    # With a set of first characters in front, the search skips all others quickly.
    firsts = re.escape("".join({token[0] for token in tokens}))
    starts = re.compile(f"[{firsts}](?<=(?={'|'.join(map(re.escape, tokens))}).)", re.DOTALL)
    return partial(starts.sub, rf"\g<0>{BREAK}")


def drop_breaks(tokenizer: Tokenizer) -> None:
    """From now on this tokenizer reads a broken token as its letters, and the break as nothing."""
    steps = [pre_tokenizers.Split(BREAK, "removed"), tokenizer.pre_tokenizer]
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([step for step in steps if step is not None])
