"""An episode's earlier replies in its later contexts.

A chat template writes a parsed reply in its own spelling. The model is to go on from what it wrote, so where
only the spelling differs, the template's text stands for the sampled ids.
"""

from collections.abc import Sequence

from models.errors import UserError
from rlhf.agents.transcript import Call, said_in
from rlhf.chat.contexts import Contexts, Spellings
from rlhf.chat.messages import Messages
from rlhf.chat.template import Variables

_MARK = "m7c1e09a4"  # stands for a reply's end, and survives any escaping


class History:
    def __init__(self, contexts: Contexts, trusted: Sequence[str], stops: Sequence[str]) -> None:
        """`stops` has the texts of the model's stop tokens."""
        self._contexts, self._trusted, self._stops = contexts, trusted, stops
        self.spellings = Spellings()
        self.malformed: set[str] = set()  # replies that could not be parsed

    def render(self, messages: Messages, variables: Variables) -> str:
        try:
            return self._contexts.render(messages, variables, self._trusted)
        except UserError:
            if not self.malformed:
                raise
        # gpt-oss's template refuses a reply that still holds its channels' tags.
        broken = {reply: {"content": self._contexts.broken(reply)} for reply in self.malformed}
        messages = [each | broken.get(each["content"], {}) for each in messages]
        return self._contexts.render(messages, variables, self._trusted)

    def after_reply(self, messages: Messages, place: int, variables: Variables) -> str:
        """The text from the end of the reply at `place` on. It is empty if that end cannot be told."""
        marked = list(messages)
        if calls := messages[place].get("tool_calls"):
            last = calls[-1] | {"function": calls[-1]["function"] | {"arguments": {"end": _MARK}}}
            marked[place] = messages[place] | {"tool_calls": [*calls[:-1], last]}
        else:
            marked[place] = {"role": "assistant", "content": _MARK}
        text = self.render(marked, variables).partition(_MARK)[2]
        if not calls:
            return text
        # The template's end of the call comes first.
        return text[min((text.index(stop) for stop in self._stops if stop in text), default=len(text)) :]

    def keep_spelling(
        self, messages: Messages, variables: Variables, text: str, ended: Sequence[Call]
    ) -> None:
        """Learn the ids of the last reply in `text`. `ended` are the calls that a stop token has ended."""
        place = next(
            (at for at in reversed(range(len(messages) - 1)) if messages[at]["role"] == "assistant"), 0
        )
        echoed = (
            call
            for call in reversed(ended)
            if len(call.messages) == place + 1
            and said_in(call.messages[-1]) == said_in(messages[place])
            and text.startswith(call.text)
        )
        if not (call := next(echoed, None)):
            return
        ids, known = call.turn.tokens[:-1], self.spellings.start_of(text)
        if known and len(known.ids) >= len(ids) and known.text.startswith(call.text):
            return
        if not (rest := self.after_reply(messages, place, variables)) or not text.endswith(rest):
            return
        reply, written = call.messages[-1], text[len(call.text) : -len(rest)]
        parts = reply["content"], reply.get("reasoning_content", "")
        # A template that drops a part, such as old reasoning, does so in deployment too.
        if all(part.strip() in written or self._contexts.broken(part).strip() in written for part in parts):
            self.spellings.add(text[: -len(rest)], ids)
