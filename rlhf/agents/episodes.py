"""What the controller tells an agent's process, and what it gets back."""

from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from models.images import ImageSpans, spans_within
from rlhf.agents.tree import shared_length
from rlhf.chat.images import ImageRules
from rlhf.chat.renderer import Renderer
from rlhf.config.agent import AgentSettings
from rlhf.config.reward import RewardSettings
from rlhf.data.prompts import Prompt
from rlhf.episode import Episode, Turn
from rlhf.plugins.outages import Outage
from rlhf.plugins.runner import Failure, controller
from rlhf.rewards.conventions.base import Reward
from workers.completion import NO_IDS


@dataclass(frozen=True)
class Setup:
    """The same for all episodes of a run."""

    settings: AgentSettings
    reward: RewardSettings
    new_renderer: Callable[[], Renderer]  # since a renderer cannot be pickled
    stop: tuple[str, ...]
    max_prompt_tokens: int  # of an episode's first call
    max_response_tokens: int
    may_pause: bool = False  # in a model call, until a later segment
    live_rewards: dict[int, Reward] = field(default_factory=dict)  # see `LiveRewards`
    vocab_size: int | None = None  # the tokens that the model embeds
    user: dict[str, Any] = field(default_factory=dict)
    images: ImageRules = field(default_factory=ImageRules)
    # What each MCP or OpenEnv server has told the first processes. A process that replaces one then shows
    # the model the same tools, and can start while the server is down.
    server_schemas: dict[str, list[dict[str, Any]]] = field(default_factory=dict)


@dataclass(frozen=True)
class Task:
    """One episode to play."""

    number: int
    prompt: Prompt
    seed: int
    group_seed: int  # the same for all episodes of the prompt
    step: int = 0  # that it is played for, of the run's `steps`. Some reward functions read both
    steps: int = 0
    scripted: bool = False  # a script stands in for the model


class TurnRequest(NamedTuple):
    """A model call on its way to the controller. It carries only the new part of its context."""

    task: int  # its episode's number
    is_first: bool  # of an attempt at the episode
    shared: int  # its context begins with so many tokens of the context of the call before it
    rest: np.ndarray  # and goes on with these
    options: tuple[int, int, tuple[str, ...], int, int]  # its `Turn`'s fields from `seed` on
    images: ImageSpans = ()  # in `rest`

    def after(self, context: np.ndarray, images: ImageSpans) -> tuple[np.ndarray, ImageSpans]:
        """Its whole context and the spans in it, given those of the call before it."""
        spans = spans_within(images, 0, self.shared) + spans_within(self.images, 0, to=self.shared)
        return np.concatenate([context[: self.shared], self.rest]), spans


class Caller:
    """Sends the model calls of one attempt at an episode, one at a time."""

    def __init__(self, task: int) -> None:
        self._task, self._previous = task, NO_IDS

    def send(self, turn: Turn, _tools: object = None) -> Future:
        """The future of its completion's fields, or of None if the episode has been given up."""
        own = turn.context_identities
        is_first, shared = not len(self._previous), shared_length(self._previous, own)
        options = turn.seed, turn.max_tokens, turn.stop, turn.spent, turn.known_tokens
        self._previous, images = own, spans_within(turn.images, shared)
        return controller.ask(
            TurnRequest(self._task, is_first, shared, turn.context[shared:], options, images)
        )


@dataclass(frozen=True, kw_only=True)
class FailedEpisode(Failure):
    """The user's code has failed, and its process has lived to report the episode."""

    episode: Episode


class StateLost(Outage):
    """An outage that sending one request again cannot mend. The episode is played again from its start."""
