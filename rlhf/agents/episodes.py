"""What the controller tells an agent's process, and what it gets back."""

from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

from rlhf.chat.without_torch import BareTokenizer
from rlhf.config.agent import AgentSettings
from rlhf.config.reward import RewardSettings
from rlhf.data.prompts import Prompt
from rlhf.episode import Episode
from rlhf.plugins.outages import Outage
from rlhf.plugins.runner import Failure


@dataclass(frozen=True)
class Setup:
    """The same for all episodes of a run."""

    settings: AgentSettings
    reward: RewardSettings
    tokenizer: BareTokenizer
    template_variables: dict[str, Any]
    started: datetime  # the time that the chat template is told
    stop_ids: tuple[int, ...]
    stop: tuple[str, ...]
    max_prompt_tokens: int  # of an episode's first call
    max_response_tokens: int
    may_pause: bool = False  # in a model call, until a later segment
    live_rewards: tuple[int, ...] = ()  # the places in `reward.fn` of functions that take `environments`
    vocab_size: int | None = None  # the tokens that the model embeds
    user: dict[str, Any] = field(default_factory=dict)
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


@dataclass(frozen=True, kw_only=True)
class FailedEpisode(Failure):
    """The user's code has failed, and its process has lived to report the episode."""

    episode: Episode


class StateLost(Outage):
    """An outage that sending one request again cannot mend. The episode is played again from its start."""
