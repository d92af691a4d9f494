"""Reward functions that take `environments`. They run in the agent's process, beside the live objects."""

from collections.abc import Awaitable, Callable, Mapping
from functools import partial
from typing import Any

from models.pixels import decoded
from rlhf.config.reward import RewardSettings
from rlhf.episode import Episode
from rlhf.plugins.outages import Unavailable, host, outage_in
from rlhf.plugins.runner import Failure
from rlhf.rewards.context import Context
from rlhf.rewards.conventions.base import Reward
from rlhf.rewards.sources import load_entry


class LiveRewards:
    def __init__(self, settings: RewardSettings, rewards: Mapping[int, Reward]) -> None:
        """`rewards` go by their places in `reward.fn`."""
        self._rewards, self._retry_s = rewards, settings.retry_s
        self._plugins = {at: load_entry(settings.entries[at]) for at in rewards}

    async def grade(
        self, episode: Episode, environment: Any, context: Context, call: Callable[..., Awaitable[Any]]
    ) -> None:
        """Fill in the episode's `live_grades`, by each function's place in `reward.fn`."""
        for at, reward in self._rewards.items():
            if not reward.scores(episode.prompt.source):
                continue
            arguments = reward.question([episode], context, decoded) | {"environments": [environment]}
            request = partial(call, self._plugins[at].call, (arguments, 1))
            for _ in range(2):  # the episode is blamed only for a failure that repeats
                try:
                    outcome = await host(f"reward {at}").ask(partial(_attempt, request), self._retry_s)
                except Exception as error:
                    outcome = Failure.of(error)
                if not isinstance(outcome, Failure) or outcome.outage:
                    break
            episode.live_grades[at] = outcome if isinstance(outcome, Failure) else outcome[0]


async def _attempt(request: Callable[[], Awaitable[Any]]) -> Any:
    """Any outage that a function reports is taken to be one that may pass."""
    try:
        return await request()
    except Exception as error:
        if outage := outage_in(error):
            raise Unavailable(str(outage)) from None
        raise
