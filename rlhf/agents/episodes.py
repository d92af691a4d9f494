"""What the controller tells an agent's process, and what it gets back."""

from dataclasses import dataclass, field
from datetime import datetime
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np

from rlhf.agents.tree import Tree
from rlhf.config.agent import AgentSettings
from rlhf.config.reward import RewardSettings
from rlhf.data.prompts import Prompt
from rlhf.plugins.runner import Failure
from rlhf.rewards.contracts import Conversation


@dataclass(frozen=True)
class Setup:
    """The same for all episodes of a run."""

    settings: AgentSettings
    reward: RewardSettings
    model: Path  # has the tokenizer
    template_variables: dict[str, Any]
    started: datetime  # the time that the chat template is told
    stop_ids: tuple[int, ...]
    stop: tuple[str, ...]
    max_prompt_tokens: int  # of an episode's first call
    max_response_tokens: int
    may_pause: bool = False  # in a model call, until a later round
    live_rewards: tuple[int, ...] = ()  # the places in `reward.fn` of functions that take `environments`
    address: str = ""  # the switchboard's
    vocab_size: int | None = None  # the tokens that the model embeds
    user: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Task:
    """One episode to play."""

    number: int
    prompt: Prompt
    seed: int
    group_seed: int  # the same for all episodes of the prompt
    trainer_state: SimpleNamespace  # for TRL's reward functions
    scripted: bool = False  # a script stands in for the model


@dataclass(frozen=True)
class Played:
    tree: Tree | None  # an episode that failed, or called no model, has none
    conversation: Conversation
    truncated: bool = False
    counts: dict[str, float] = field(default_factory=dict)  # by the metric's name below `agent/`
    versions: np.ndarray = field(default_factory=partial(np.empty, 0, np.int32))  # of its sampled tokens

    @property
    def has_failed(self) -> bool:
        talk = self.conversation
        return any(isinstance(each, Failure) for each in (talk.grade, *talk.live_grades.values()))
