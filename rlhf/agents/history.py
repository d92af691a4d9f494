"""An episode's model calls so far, and what follows from them: its next context, and what rewards read.

A chat template writes a parsed reply in its own spelling, and an agent may edit it. The model still goes on
from the ids that it sampled wherever only the spelling differs, and rewards read each reply as sampled.
"""

import hashlib
import json
from bisect import insort_left
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from models.errors import UserError
from models.images import ImageSpans, spans_within
from rlhf.agents.tree import shared_length
from rlhf.chat.formats import Schemas
from rlhf.chat.images import ImageReader
from rlhf.chat.messages import REASONING_TAGS, Message, Messages, normalised, with_tool_names
from rlhf.chat.plain import json_text
from rlhf.chat.renderer import Renderer
from rlhf.chat.template import PLACEHOLDER, Text, Variables
from rlhf.episode import Turn
from workers.completion import NO_IDS


class Context(NamedTuple):
    """What a model call is given."""

    messages: Messages
    variables: Variables  # of the chat template
    text: str  # as the template wrote it

    @property
    def tools(self) -> Schemas:
        return self.variables.get("tools") or []


class Fingerprint(NamedTuple):
    """Stands for a text. With each call's whole text, a long episode would take hundreds of megabytes."""

    length: int
    end: str
    digest: int

    @staticmethod
    def of(text: str) -> "Fingerprint":
        return Fingerprint(len(text), text[-256:], hash(text))

    def begins(self, text: str) -> bool:
        has_end = text.startswith(self.end, self.length - len(self.end))
        return has_end and hash(text[: self.length]) == self.digest


class Call(NamedTuple):
    """A `Turn`, with the messages that its tokens stand for."""

    turn: Turn
    messages: Messages  # that it was given
    variables: Variables
    text: Fingerprint  # of its context
    reply: Message
    stop: str | None  # the caller's stop string, if one has ended the reply
    malformed: str | None  # why a tool call in the reply cannot be read

    @property
    def truncated(self) -> bool:
        return self.turn.completion.truncated


class History:
    def __init__(self, renderer: Renderer, of_data: Messages, reader: ImageReader) -> None:
        """`of_data` is the row's prompt, whose texts may hold control tokens."""
        self._renderer, self._trusted = renderer, [message["content"] for message in of_data]
        self.reader = reader  # has the episode's images
        self.calls: list[Call] = []
        # Texts that the model knows as the first so many tokens of a turn, the shortest first.
        self._spellings: list[tuple[Fingerprint, Turn, int]] = []
        self._last_given: tuple[str, Messages] = "", []  # a call's messages as JSON, and normalised

    def normalised(self, given: Any) -> Messages:
        """An agent's messages in the one form. Where they extend the last call's, only the new are read."""
        given = self.reader.tagged(given)
        text, (last, messages) = json_text(given, "messages"), self._last_given
        if last and text.startswith(start := f"{last[:-1]}, "):
            messages = with_tool_names(messages + normalised(json.loads(f"[{text[len(start) :]}")))
        else:
            messages = normalised(given)
        self._last_given = text, messages
        return messages

    def render(self, messages: Messages, variables: Variables) -> Context:
        guard, prompt = self._renderer.guard, self._renderer.prompt
        guarded = [guard.message(each, self._trusted) for each in messages]
        try:
            return Context(messages, variables, prompt(guarded, variables).text)
        except UserError:
            malformed = {call.reply["content"] for call in self.calls if call.malformed is not None}
            if not malformed:
                raise
        # gpt-oss's template refuses a reply that still holds its channels' tags.
        guarded = [
            x | {"content": guard.text(x["content"])} if x["content"] in malformed else x for x in guarded
        ]
        return Context(messages, variables, prompt(guarded, variables).text)

    def encode(self, context: Context, most: int) -> Turn:
        """A new turn with this context. Of one with far more than `most` ids, only an overlong start."""
        self._learn_last_reply(context)
        start, known, images = self._known_start(context.text)
        expanded = self._renderer.expand(Text(context.text[start:]), self.reader.images)
        rest, reach = expanded.text.text, 8 * most  # characters
        while True:
            ids = self._renderer.encode_part(rest[:reach], follows=bool(start))
            if reach >= len(rest) or len(ids) > 2 * most:
                images += expanded.spans(ids, len(known))
                return Turn(np.concatenate([known, np.array(ids, np.int32)]), images=images)
            reach *= 4

    def known_tokens(self, context: Context, turn: Turn) -> int:
        """For how much of its context the last call has columns, if that must come first in the tree."""
        if not self.calls or len(context.messages) <= len((last := self.calls[-1]).messages):
            return 0
        shared = shared_length(turn.context_identities, last.turn.identities)
        return shared - 1 if shared > len(last.turn.context) else 0

    def record(self, context: Context, turn: Turn, stops: Sequence[str]) -> Call:
        """Add a turn that has been sampled. The text of its reply ends before any of `stops`."""
        text, stop = self._read(context, turn, stops)
        reply, malformed = self._renderer.format.parse(context.text, text, context.tools)
        for index, call in enumerate(reply.get("tool_calls", ())):
            # Templates may print the id, so it follows from the seed. Mistral's wants nine characters.
            call.setdefault("id", hashlib.sha256(f"{turn.seed} {index}".encode()).hexdigest()[:9])
        self._share_context(turn)
        messages, written = context.messages, Fingerprint.of(context.text)
        (reply,) = normalised([reply])
        self.calls.append(Call(turn, messages, context.variables, written, reply, stop, malformed))
        return self.calls[-1]

    def transcript(self, calls: Sequence[Call]) -> tuple[Messages, list[int]]:
        """The conversation that led to the last of these calls, and its ids after the episode's prompt.

        It is put together backwards, along the replies that each call was shown.
        """
        messages: Messages = []
        ids: list[np.ndarray] = []
        call = calls[index := len(calls) - 1]
        while link := _continued(call, calls[:index]):
            index, place = link
            messages[:0] = [*call.messages[place + 1 :], call.reply]
            ids += [call.turn.sampled, self._between(calls[index].turn, call, place)]
            call = calls[index]
        shared = shared_length(calls[0].turn.context_identities, call.turn.context_identities)
        ids.append(call.turn.tokens[shared:])
        return [*call.messages, call.reply, *messages], np.concatenate(ids[::-1]).tolist()

    def _read(self, context: Context, turn: Turn, stops: Sequence[str]) -> tuple[str, str | None]:
        """The reply's text, and the stop string that follows it. Its spelling is learnt."""
        decode = partial(self._renderer.decode, turn.context)
        said = turn.sampled[: -1 if turn.sampled[-1] in self._renderer.stop_ids else None]
        # A template may end a past turn with another token than the sampled one, as gpt-oss's does.
        text, lengths = decode(said), {len(said), len(turn.sampled)}
        if stop := min((each for each in stops if each in text), key=text.index, default=None):
            text = text.partition(stop)[0]
            while not text.startswith(decode(said)):
                said = said[:-1]
        for length in sorted({*lengths, len(said)}, reverse=True):
            self._learn(context.text + decode(turn.sampled[:length]), turn, len(turn.context) + length)
        return text, stop

    def _share_context(self, turn: Turn) -> None:
        """Let the earlier contexts that this turn's extends be views of it, so that one copy is kept."""
        older = self.calls[-1].turn.context if self.calls else NO_IDS
        if shared_length(older, turn.context) == len(older):
            for earlier in (call.turn for call in self.calls):
                if earlier.context is older or earlier.context.base is older:
                    earlier.context = turn.context[: len(earlier.context)]

    def _learn(self, text: str, turn: Turn, tokens: int) -> None:
        insort_left(self._spellings, (Fingerprint.of(text), turn, tokens), key=lambda each: each[0].length)

    def _known_start(self, text: str) -> tuple[int, np.ndarray, ImageSpans]:
        """The length of the longest known text that this one begins with, its ids and its images."""
        for known, turn, tokens in reversed(self._spellings):
            if known.begins(text):
                return known.length, turn.tokens[:tokens], spans_within(turn.images, 0, tokens)
        return 0, NO_IDS, ()

    def _learn_last_reply(self, context: Context) -> None:
        """Let the template's spelling of the last reply in a context stand for the ids that were sampled."""
        messages, text = context.messages, context.text
        place = next(iter(_replies_in(messages)), 0)
        echoed = (
            call
            for call in reversed(self.calls)
            if len(call.messages) == place
            and call.turn.sampled[-1] in self._renderer.stop_ids
            and _said_in(call.reply) == _said_in(messages[place])
            and call.text.begins(text)
        )
        if not (call := next(echoed, None)):
            return
        tokens, (start, known, _) = len(call.turn.tokens) - 1, self._known_start(text)
        if len(known) >= tokens and start >= call.text.length:
            return
        if not (rest := self._after_reply(context, place)) or not text.endswith(rest):
            return
        written, guard = text[call.text.length : -len(rest)], self._renderer.guard
        parts = [call.reply["content"], call.reply.get("reasoning_content", "")]
        if "tool_calls" not in call.reply:  # an answer's reasoning counts even if it is empty
            sampled = self._renderer.decode(call.turn.context, call.turn.sampled)
            parts += [tag for tag in REASONING_TAGS.values() if tag in sampled]
        # A template that drops a part, such as old reasoning, does so in deployment too.
        if all(part.strip() in written or guard.text(part).strip() in written for part in parts):
            self._learn(text[: -len(rest)], call.turn, tokens)

    def _after_reply(self, context: Context | Call, place: int) -> str:
        """The text from the end of the reply at `place` on. It is empty if that end cannot be told."""
        marked = list(context.messages)
        if calls := marked[place].get("tool_calls"):
            last = calls[-1] | {"function": calls[-1]["function"] | {"arguments": {"end": PLACEHOLDER}}}
            marked[place] = marked[place] | {"tool_calls": [*calls[:-1], last]}
        else:
            marked[place] = {"role": "assistant", "content": PLACEHOLDER}
        text = self.render(marked, context.variables).text.partition(PLACEHOLDER)[2]
        # The template's end of the call comes first.
        return text.removeprefix(self._renderer.format.up_to_stop(text)) if calls else text

    def _between(self, turn: Turn, later: Call, place: int) -> np.ndarray:
        """The tokens between the turn's reply, which is at `place` in the later call, and that call's own."""
        tokens, context, stop_ids = turn.tokens, later.turn.context, self._renderer.stop_ids
        if shared_length(turn.identities, later.turn.context_identities) == len(tokens):
            return context[len(tokens) :]
        rest = self._renderer.expand(Text(self._after_reply(later, place)), self.reader.images)
        ids = self._renderer.encode_part(rest.text.text)
        has_ended = bool(ids) and ids[0] in stop_ids and tokens[-1] in stop_ids
        return np.array(ids[has_ended:], np.int32)


def _continued(call: Call, earlier: Sequence[Call]) -> tuple[int, int] | None:
    """The index of the earlier call whose reply this one was shown last, and that reply's place.

    A message is a call's reply if it follows the same messages, or else if it says the same.
    """
    given = call.messages
    for place in _replies_in(given):
        before, said = given[:place], _said_in(given[place])
        likeness = [(each.messages == before, _said_in(each.reply) == said) for each in earlier]
        if any(best := max(likeness, default=())):
            alike = [index for index, each in enumerate(likeness) if each == best][::-1]
            context = call.turn.context_identities
            return max(alike, key=lambda at: shared_length(earlier[at].turn.identities, context)), place
    return None


def _replies_in(messages: Messages) -> list[int]:
    """Their places, the last first. An assistant's message that the model is to continue is no reply."""
    return [at for at in reversed(range(len(messages) - 1)) if messages[at]["role"] == "assistant"]


def _said_in(reply: Message) -> tuple[str, list[Message]]:
    return reply["content"], reply.get("tool_calls", [])
