"""The token at which a chat template ends an assistant's turn, and the model should stop."""

import re
from functools import cache, cached_property

from models.errors import UserError
from rlhf.chat.messages import Messages
from rlhf.chat.template import ANSWER, PLACEHOLDER, QUESTION, ChatTemplate

_TAG = re.compile(r"<[^<>\s]+>|\[[^\[\]\s]+\]")


class TurnEnds:
    """A marker is a token that was added to the vocabulary, or is shaped like a tag."""

    def __init__(self, template: ChatTemplate) -> None:
        self._template, self._tokenizer = template, template.tokenizer
        self._eos: str = self._tokenizer.eos_token or ""
        self._opening = cache(self._probe_opening)
        self.ids: set[int] = set()  # of the markers that have ended a turn so far

    def ended(self, reply: str, next_role: str) -> str:
        """The reply up to the marker at which sampling stops. One is added if the template has none."""
        reply = reply.rstrip().removesuffix(self._unasked_prompt)
        if self._last_marker(self.closing) is None:
            reply += self._opening(next_role)
        elif self._last_marker(reply) is None:
            reply += self._required_eos()
        if (end := self._last_marker(self.without_extra_eos(reply))) is not None:
            self.ids.add(end)
        return reply

    def without_extra_eos(self, text: str) -> str:
        """Some templates, such as Phi-3's, write EOS after the last turn's own end. This takes it off."""
        own_end = self.closing.removesuffix(self._eos).rstrip()
        rest = text.removesuffix(self._eos).rstrip()
        return rest if self._last_marker(own_end) is not None and rest.endswith(own_end) else text

    def closing_ids(self) -> frozenset[int]:
        """The marker with which the template itself ends a last reply, if it writes one."""
        end = self._last_marker(self.without_extra_eos(self.closing))
        return frozenset() if end is None else frozenset({end})

    @cached_property
    def closing(self) -> str:
        """What the template writes after a conversation's last reply."""
        return self._after_reply([]).strip().removesuffix(self._unasked_prompt)

    @cached_property
    def _unasked_prompt(self) -> str:
        """The generation prompt of a template that writes one after every conversation, as some do."""
        asked = self._template.render([QUESTION], {}, add_generation_prompt=True)
        if asked != self._template.render([QUESTION], {}):
            return ""
        after = self._after_reply([]).strip()
        rest = after.removeprefix(self._first_marker(after))
        return rest if asked.rstrip().endswith(rest) else ""

    def _probe_opening(self, role: str) -> str:
        """The marker that begins the next turn, at which models such as GLM stop. Without one, EOS."""
        after = self._after_reply([{"role": role, "content": "?"}])
        marker = self._first_marker(after.lstrip())
        return after[: after.index(marker)] + marker if marker else self._required_eos()

    def _required_eos(self) -> str:
        if not self._eos:
            raise UserError("the chat template ends a reply with no token, and the tokenizer has no EOS")
        return self._eos

    def _after_reply(self, following: Messages) -> str:
        probe = [QUESTION, ANSWER | {"content": PLACEHOLDER}]
        return self._template.render(probe + following, {}).rpartition(PLACEHOLDER)[2]

    def _first_marker(self, text: str) -> str:
        """The marker that the text begins with, or the empty text."""
        return next((marker for marker in self._markers if text.startswith(marker)), "")

    def _last_marker(self, text: str) -> int | None:
        """The id of the marker that the text ends with, if any."""
        ends = (text[-length:] for length in self._marker_lengths)
        return next((self._markers[end] for end in ends if end in self._markers), None)

    @cached_property
    def _markers(self) -> dict[str, int]:
        """The longest first."""
        added = self._tokenizer.get_added_vocab()
        vocabulary = self._tokenizer.get_vocab()
        names = [name for name in vocabulary if _TAG.fullmatch(name) or (name in added and name.strip())]
        return {name: vocabulary[name] for name in sorted(names, key=len, reverse=True)}

    @cached_property
    def _marker_lengths(self) -> list[int]:
        return list(dict.fromkeys(map(len, self._markers)))
