"""An agent's model calls on their way to the controller."""

from concurrent.futures import Future
from typing import NamedTuple

import numpy as np

from rlhf.agents.tree import shared_length
from rlhf.episode import Turn
from rlhf.plugins.runner import controller
from workers.completion import NO_IDS


class TurnRequest(NamedTuple):
    """A model call on its way to the controller. It carries only the new part of its context."""

    task: int  # its episode's number
    is_first: bool  # of an attempt at the episode
    shared: int  # its context begins with so many tokens of the context of the call before it
    rest: np.ndarray  # and goes on with these
    options: tuple[int, int, tuple[str, ...], int, int]  # its `Turn`'s fields from `seed` on


class Caller:
    """Sends the model calls of one attempt at an episode, one at a time."""

    def __init__(self, task: int) -> None:
        self._task, self._previous = task, NO_IDS

    def send(self, turn: Turn, _tools: object = None) -> Future:
        """The future of its completion's fields, or of None if the episode has been given up."""
        is_first, shared = not len(self._previous), shared_length(self._previous, turn.context)
        options = turn.seed, turn.max_tokens, turn.stop, turn.spent, turn.known_tokens
        self._previous = turn.context
        return controller.ask(TurnRequest(self._task, is_first, shared, turn.context[shared:], options))
