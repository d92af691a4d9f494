"""What an episode's rewards read: the conversation that led to its last call, with each reply as sampled.

The last call's own context will not do. There the chat template has spelled the earlier replies in its own
way, and the agent or its client may have edited them.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from rlhf.agents.tree import Turn, shared_length
from rlhf.chat.messages import Message, Messages
from rlhf.chat.template import Variables


class Call(NamedTuple):
    turn: Turn
    messages: Messages  # with the reply
    variables: Variables  # of the chat template
    text: str  # of its context, as that wrote it
    versions: np.ndarray  # of the weights, for each sampled token


class Transcript(NamedTuple):
    messages: Messages
    ids: list[int]  # of all that follows the episode's prompt


type IdsAfter = Callable[[Call, int], list[int]]  # of a call's context, after the reply at that place


def transcript_of(calls: Sequence[Call], ids_after: IdsAfter, stop_ids: Sequence[int]) -> Transcript:
    """It is put together from the last call backwards, along the replies that each call was shown."""
    messages: list[Messages] = []
    ids: list[np.ndarray] = []
    call = calls[index := len(calls) - 1]
    while link := _continued(call, calls[:index]):
        index, place = link
        messages.append(call.messages[place + 1 :])
        ids += [call.turn.sampled, _between(calls[index].turn, call, place, ids_after, stop_ids)]
        call = calls[index]
    messages.append(call.messages)
    ids.append(call.turn.tokens[shared_length(calls[0].turn.context, call.turn.context) :])
    whole = [message for part in reversed(messages) for message in part]
    return Transcript(whole, np.concatenate(ids[::-1]).tolist())


def _continued(call: Call, earlier: Sequence[Call]) -> tuple[int, int] | None:
    """The index of the earlier call whose reply this one was shown last, and that reply's place.

    A message is a call's reply if it follows the same messages, or else if it says the same. An assistant's
    message that the model is to continue is the agent's own.
    """
    given = call.messages[:-1]
    for place in reversed(range(len(given) - 1)):
        if given[place]["role"] != "assistant":
            continue
        before, said = given[:place], said_in(given[place])
        likeness = [
            (
                len(each.messages) == place + 1 and each.messages[:-1] == before,
                said_in(each.messages[-1]) == said,
            )
            for each in earlier
        ]
        if any(best := max(likeness, default=())):
            alike = [index for index, each in enumerate(likeness) if each == best][::-1]
            return max(alike, key=lambda at: shared_length(earlier[at].turn.tokens, call.turn.context)), place
    return None


def said_in(reply: Message) -> tuple[str, list[Message]]:
    return reply["content"], reply.get("tool_calls", [])


def _between(turn: Turn, later: Call, place: int, ids_after: IdsAfter, stop_ids: Sequence[int]) -> np.ndarray:
    """The tokens between the turn's reply, which is at `place` in the later call, and that call's own."""
    tokens, context = turn.tokens, later.turn.context
    if shared_length(tokens, context) == len(tokens):
        return context[len(tokens) :]
    ids = ids_after(later, place)
    has_ended = bool(ids) and ids[0] in stop_ids and tokens[-1] in stop_ids
    return np.array(ids[has_ended:], np.int32)
