"""An episode's model calls so far, and what follows from them: its next context, and what rewards read.

A chat template writes a parsed reply in its own spelling, and an agent may edit it. The model still goes on
from the ids that it sampled wherever only the spelling differs, and rewards read each reply as sampled.
"""

import hashlib
from bisect import insort_left
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from models.errors import UserError
from rlhf.agents.tree import shared_length
from rlhf.chat.formats import MalformedCall
from rlhf.chat.messages import Message, Messages, normalised, with_all_spellings
from rlhf.chat.renderer import Renderer
from rlhf.chat.template import Variables
from rlhf.episode import Turn

_MARK = "m7c1e09a4"  # stands for a reply's end, and survives any escaping


class Context(NamedTuple):
    """What a model call is given."""

    messages: Messages
    variables: Variables  # of the chat template
    text: str  # as the template wrote it


class Call(NamedTuple):
    """A `Turn`, with the messages that its tokens stand for."""

    turn: Turn
    context: Context
    reply: Message
    malformed: str | None  # why a tool call in the reply cannot be read

    @property
    def truncated(self) -> bool:
        return self.turn.completion.truncated


class History:
    def __init__(self, renderer: Renderer, of_data: Messages) -> None:
        """`of_data` is the row's prompt, whose texts may hold control tokens."""
        self._renderer, self._trusted = renderer, [message["content"] for message in of_data]
        self.calls: list[Call] = []
        self._spellings: list[tuple[str, np.ndarray]] = []  # texts that the model knows as these ids

    def render(self, messages: Messages, variables: Variables) -> Context:
        guard, prompt = self._renderer.guard, self._renderer.prompt
        guarded = [with_all_spellings(guard.message(each, self._trusted)) for each in messages]
        try:
            return Context(messages, variables, prompt(guarded, variables).text)
        except UserError:
            if not (
                malformed := {call.reply["content"] for call in self.calls if call.malformed is not None}
            ):
                raise
        # gpt-oss's template refuses a reply that still holds its channels' tags.
        guarded = [
            x | {"content": guard.text(x["content"])} if x["content"] in malformed else x for x in guarded
        ]
        return Context(messages, variables, prompt(guarded, variables).text)

    def encode(self, context: Context, most: int) -> np.ndarray:
        """The context's ids. Of one with far more than `most`, only a start that is too long as well."""
        self._learn_last_reply(context)
        start, known = self._known_start(context.text)
        rest, reach = context.text[len(start) :], 8 * most  # characters
        while True:
            ids = self._renderer.encode_part(rest[:reach], follows=bool(start))
            if reach >= len(rest) or len(ids) > 2 * most:
                return np.concatenate([known, np.array(ids, np.int32)])
            reach *= 4

    def read(
        self, context: Context, turn: Turn, stops: Sequence[str], seed: int
    ) -> tuple[Message, str | None]:
        """The sampled reply as a message, which ends before any of `stops`, and any fault in its calls."""
        said = turn.sampled[: -1 if turn.sampled[-1] in self._renderer.stop_ids else None]
        text = self._renderer.decode(turn.context, said)
        # A template may end a past turn with another token than the sampled one, as gpt-oss's does.
        lengths = {len(said), len(turn.sampled)}
        if ends := [text.index(each) for each in stops if each in text]:
            text = text[: min(ends)]
            while not text.startswith(self._renderer.decode(turn.context, said)):
                said = said[:-1]
        tokens = turn.tokens
        for length in sorted({*lengths, len(said)}, reverse=True):
            spelt = context.text + self._renderer.decode(turn.context, turn.sampled[:length])
            self._learn(spelt, tokens[: len(turn.context) + length])
        try:
            message = self._renderer.format.parse(context.text, text, context.variables.get("tools") or [])
        except MalformedCall as error:
            return {"role": "assistant", "content": text}, str(error)
        for index, call in enumerate(message.get("tool_calls", ())):
            # Templates may print the id, so it follows from the seed. Mistral's wants nine characters.
            call.setdefault("id", hashlib.sha256(f"{seed} {index}".encode()).hexdigest()[:9])
        return normalised([message])[0], None

    def transcript(self, calls: Sequence[Call]) -> tuple[Messages, list[int]]:
        """The conversation that led to the last of these calls, and its ids after the episode's prompt.

        It is put together backwards, along the replies that each call was shown.
        """
        messages: Messages = []
        ids: list[np.ndarray] = []
        call = calls[index := len(calls) - 1]
        while link := _continued(call, calls[:index]):
            index, place = link
            messages[:0] = [*call.context.messages[place + 1 :], call.reply]
            ids += [call.turn.sampled, self._between(calls[index].turn, call, place)]
            call = calls[index]
        ids.append(call.turn.tokens[shared_length(calls[0].turn.context, call.turn.context) :])
        return [*call.context.messages, call.reply, *messages], np.concatenate(ids[::-1]).tolist()

    def _learn(self, text: str, ids: np.ndarray) -> None:
        insort_left(self._spellings, (text, ids), key=lambda spelling: len(spelling[0]))

    def _known_start(self, text: str) -> tuple[str, np.ndarray]:
        """The longest known text that this one begins with, and its ids."""
        known = (each for each in reversed(self._spellings) if text.startswith(each[0]))
        return next(known, ("", np.empty(0, np.int32)))

    def _learn_last_reply(self, context: Context) -> None:
        """Let the template's spelling of the last reply in a context stand for the ids that were sampled."""
        messages, text = context.messages, context.text
        place = next(iter(_replies_in(messages)), 0)
        echoed = (
            call
            for call in reversed(self.calls)
            if len(call.context.messages) == place
            and call.turn.sampled[-1] in self._renderer.stop_ids
            and _said_in(call.reply) == _said_in(messages[place])
            and text.startswith(call.context.text)
        )
        if not (call := next(echoed, None)):
            return
        ids, (start, known) = call.turn.tokens[:-1], self._known_start(text)
        if len(known) >= len(ids) and start.startswith(call.context.text):
            return
        if not (rest := self._after_reply(context, place)) or not text.endswith(rest):
            return
        written, guard = text[len(call.context.text) : -len(rest)], self._renderer.guard
        parts = call.reply["content"], call.reply.get("reasoning_content", "")
        # A template that drops a part, such as old reasoning, does so in deployment too.
        if all(part.strip() in written or guard.text(part).strip() in written for part in parts):
            self._learn(text[: -len(rest)], ids)

    def _after_reply(self, context: Context, place: int) -> str:
        """The text from the end of the reply at `place` on. It is empty if that end cannot be told."""
        marked = list(context.messages)
        if calls := marked[place].get("tool_calls"):
            last = calls[-1] | {"function": calls[-1]["function"] | {"arguments": {"end": _MARK}}}
            marked[place] = marked[place] | {"tool_calls": [*calls[:-1], last]}
        else:
            marked[place] = {"role": "assistant", "content": _MARK}
        text = self.render(marked, context.variables).text.partition(_MARK)[2]
        if not calls:
            return text
        stops = (text.index(stop) for stop in self._renderer.format.stops if stop in text)
        return text[min(stops, default=len(text)) :]  # the template's end of the call comes first

    def _between(self, turn: Turn, later: Call, place: int) -> np.ndarray:
        """The tokens between the turn's reply, which is at `place` in the later call, and that call's own."""
        tokens, context, stop_ids = turn.tokens, later.turn.context, self._renderer.stop_ids
        if shared_length(tokens, context) == len(tokens):
            return context[len(tokens) :]
        ids = self._renderer.encode_part(self._after_reply(later.context, place))
        has_ended = bool(ids) and ids[0] in stop_ids and tokens[-1] in stop_ids
        return np.array(ids[has_ended:], np.int32)


def _continued(call: Call, earlier: Sequence[Call]) -> tuple[int, int] | None:
    """The index of the earlier call whose reply this one was shown last, and that reply's place.

    A message is a call's reply if it follows the same messages, or else if it says the same.
    """
    given = call.context.messages
    for place in _replies_in(given):
        before, said = given[:place], _said_in(given[place])
        likeness = [(each.context.messages == before, _said_in(each.reply) == said) for each in earlier]
        if any(best := max(likeness, default=())):
            alike = [index for index, each in enumerate(likeness) if each == best][::-1]
            return max(alike, key=lambda at: shared_length(earlier[at].turn.tokens, call.turn.context)), place
    return None


def _replies_in(messages: Messages) -> list[int]:
    """Their places, the last first. An assistant's message that the model is to continue is no reply."""
    return [at for at in reversed(range(len(messages) - 1)) if messages[at]["role"] == "assistant"]


def _said_in(reply: Message) -> tuple[str, list[Message]]:
    return reply["content"], reply.get("tool_calls", [])
