"""What a run produces: turns, the episodes that they make up, and each prompt's group of episodes."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from models.images import Image, ImageSpans, identities
from rlhf.grade import Grade
from rlhf.plugins.runner import Failure
from workers.completion import NO_IDS, Completion

if TYPE_CHECKING:  # plugins' processes import this module, and need neither
    from rlhf.data.prompts import Prompt
    from workers.spec import Sampling

_NOTHING_YET = Completion()


@dataclass(eq=False)
class Turn:
    """One model call: its context, and its completion as far as that has been sampled."""

    context: np.ndarray
    completion: Completion = _NOTHING_YET
    seed: int = 0
    max_tokens: int = 0
    stop: tuple[str, ...] = ()
    spent: int = 0  # how much of `rollout.max_response_tokens` its episode has used before it samples
    known_tokens: int = 0  # for so many tokens of the context, an earlier turn has the engine's columns
    number: int = 0  # in the agent's process: how many calls the agent had begun before this one
    images: ImageSpans = ()  # in the context

    @property
    def sampled(self) -> np.ndarray:
        return self.completion.ids

    @property
    def tokens(self) -> np.ndarray:
        return np.concatenate([self.context, self.sampled])

    @property
    def context_identities(self) -> np.ndarray:
        """The context, in a form that also tells its images apart. Compare these, and not the ids."""
        return identities(self.context, self.images)

    @property
    def identities(self) -> np.ndarray:
        """The same for all its `tokens`."""
        return identities(self.tokens, self.images)

    @property
    def has_ended(self) -> bool:
        """Whether it has come to a stop, or to `max_tokens`. The end of a segment is neither."""
        length = len(self.sampled)
        return length > 0 and (not self.completion.truncated or length >= self.max_tokens)


class Score(NamedTuple):
    """What the rewards have made of an episode."""

    reward: float  # NaN if the episode is left out of the loss
    unshaped: float  # before the length penalty and the score for truncation
    parts: Mapping[str, float] = {}  # of each function and the reward model, unweighted
    failure: Failure | None = None
    token_rewards: np.ndarray | None = None  # the part of the reward that is earned at each of its `ids`


@dataclass(eq=False)
class Episode:
    """One sample, from its prompt to its score. A single response is an episode of one turn.

    An agent's turns make a tree, in which the tokens that they share stand once. Say the model answers the
    context `1 2` with `3 4`. The agent drops the 4, adds a tool's result 5, and the model answers with 6:

        index              0  1    2    3    4    5
        context            1  2
        ids                        3    4    5    6
        mask                       1    1    0    1     whether the policy has sampled it
        after                      1    2    2    4     the index of the token that it follows
        sampler_logprobs         -.1  -.7    0  -.2     one of the `columns`
    """

    prompt: "Prompt"
    turns: list[Turn] = field(default_factory=list)  # the model calls so far, until it has ended
    has_ended: bool = False

    # Its tokens, once it has ended.
    context: np.ndarray = field(default_factory=lambda: NO_IDS)  # of its first turn
    ids: np.ndarray = field(default_factory=lambda: NO_IDS)
    columns: Mapping[str, np.ndarray] = field(default_factory=dict)  # as in a `Completion`
    mask: np.ndarray | None = None  # a single response needs neither of these two
    after: np.ndarray | None = None
    turn_ends: Sequence[int] = ()  # of an agent: where in `ids` each turn ends, in the order of its calls
    truncated: bool = False
    images: ImageSpans = ()  # in `context` and `ids`, counted over both as `after` is

    # What an agent's episode has besides.
    messages: list[dict[str, Any]] | None = None
    prompt_messages: int = 0  # how many of them came before the model's first reply
    message_images: tuple[Image, ...] = ()  # those that stand in the messages as tags
    transcript: Sequence[int] = ()  # the ids of the messages after those, tool results included
    grade: Grade | Failure | None = None  # the agent's or the environment's own
    is_final: bool = False  # that grade is the whole reward
    tool_rewards: list[float] = field(default_factory=list)
    live_grades: dict[int, Grade | Failure] = field(default_factory=dict)  # see `LiveRewards`
    counts: dict[str, float] = field(default_factory=dict)  # by the metric's name below `agent/`

    text: str = ""  # `response_ids` without special tokens, once the rewards have read them
    score: Score | None = None

    @staticmethod
    def left_out(prompt: "Prompt", failure: Failure) -> "Episode":
        """An agent's episode whose tokens are lost. It has one in their place, which is not trained on."""
        columns = {"sampler_logprobs": np.zeros(1, np.float32), "versions": np.zeros(1, np.int32)}
        return Episode(
            prompt,
            has_ended=True,
            ids=np.zeros(1, np.int32),
            columns=columns,
            mask=np.zeros(1, bool),
            after=np.full(1, -1, np.int32),
            messages=[],
            grade=failure,
            is_final=True,
        )

    def end_with(self, turn: Turn) -> None:
        """Become the single response that this turn is."""
        self.ids, self.columns, self.truncated = turn.completion
        self.context, self.images, self.turns, self.has_ended = turn.context, turn.images, [], True

    @property
    def response_ids(self) -> np.ndarray:
        """The ids that rewards read."""
        return self.ids if self.messages is None else np.asarray(self.transcript, np.int32)

    @property
    def agent_failures(self) -> list[Failure]:
        """Those of the agent, and of the reward functions that ran beside it."""
        return [each for each in (self.grade, *self.live_grades.values()) if isinstance(each, Failure)]


@dataclass(eq=False)
class Group:
    """The episodes of one prompt. Episode i is drawn with `seed + i`."""

    prompt: "Prompt"
    sampling: "Sampling"
    seed: int = 0
    step: int = 0  # that it was admitted for
    position: int = 0  # of its prompt in the endless stream of epochs
    rows: int = 1  # of the data that it uses up: its own, and those before it that a callback has refused
    greedy: "Group | None" = None  # ReMax's baseline
    allowance: int = 0  # the tokens that each episode may have used so far. Every segment adds to it
    episodes: list[Episode] = field(init=False)

    def __post_init__(self) -> None:
        self.episodes = [Episode(self.prompt) for _ in range(self.sampling.samples)]

    @property
    def unfinished(self) -> list[Episode]:
        return [each for each in self.episodes if not each.has_ended]


def episodes_of(groups: Sequence[Group]) -> list[Episode]:
    return [episode for group in groups for episode in group.episodes]


def seed_of(*parts: object) -> int:
    """A seed that follows from these parts. It has 62 bits, which leaves room to add a sample's number."""
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:8]) >> 2
