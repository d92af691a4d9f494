"""An agent's model calls on their way to the controller. Each carries only the new part of its context."""

from collections.abc import Iterable, Iterator
from concurrent.futures import Future
from typing import NamedTuple

import numpy as np

from rlhf.agents.tree import shared_length
from rlhf.episode import Turn
from rlhf.plugins.runner import controller
from workers.completion import NO_IDS, Completion


class TurnRequest(NamedTuple):
    """A `Turn` that is yet to be sampled."""

    task: int  # its episode's number
    is_first: bool  # of an attempt at the episode
    shared: int  # its context begins with so many tokens of the context of the call before it
    rest: np.ndarray  # and goes on with these
    options: tuple[int, int, tuple[str, ...], int, int]  # the turn's fields from `seed` on

    def turn(self, previous_context: np.ndarray) -> Turn:
        return Turn(np.concatenate([previous_context[: self.shared], self.rest]), Completion(), *self.options)


class Caller:
    """Sends the calls of one attempt at an episode, one at a time."""

    def __init__(self, task: int) -> None:
        self._task, self._previous = task, NO_IDS

    def send(self, turn: Turn, _tools: object = None) -> Future:
        """The future of its completion's fields, or of None if the episode has been given up."""
        context, previous = turn.context, self._previous
        shared, self._previous = shared_length(previous, context), context
        options = turn.seed, turn.max_tokens, turn.stop, turn.spent, turn.known_tokens
        return controller.ask(TurnRequest(self._task, not len(previous), shared, context[shared:], options))


def turns_of(calls: Iterable[TurnRequest]) -> Iterator[Turn]:
    """The calls of one attempt, with their whole contexts."""
    context = NO_IDS
    for call in calls:
        yield (turn := call.turn(context))
        context = turn.context
