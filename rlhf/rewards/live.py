"""Reward functions that take `environments`. They run in the agent's process, beside the live objects."""

from collections.abc import Awaitable, Callable, Mapping
from copy import deepcopy
from functools import partial
from typing import Any

from rlhf.config.reward import RewardSettings
from rlhf.episode import Episode
from rlhf.plugins.outages import Unavailable, host, outage_in
from rlhf.plugins.runner import Failure
from rlhf.rewards.context import Context
from rlhf.rewards.conventions.base import Arguments, Reward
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
            function, arguments = partial(call, self._plugins[at].call), reward.question([episode], context)
            attempt = partial(_attempt, function, arguments, environment)
            for _ in range(2):  # the episode is blamed only for a failure that repeats
                try:
                    outcome = await host(f"reward {at}").ask(attempt, self._retry_s)
                except Exception as error:
                    outcome = Failure.of(error)
                if not isinstance(outcome, Failure) or outcome.outage:
                    break
            episode.live_grades[at] = outcome if isinstance(outcome, Failure) else outcome[0]


async def _attempt(function: Callable[[Any], Awaitable[Any]], arguments: Arguments, environment: Any) -> Any:
    """Any outage that a function reports is taken to be one that may pass."""
    try:
        own = deepcopy(arguments)  # as pickling does for a pool, this also decodes each `Picture`
        return await function((own | {"environments": [environment]}, 1))
    except Exception as error:
        if outage := outage_in(error):
            raise Unavailable(str(outage)) from None
        raise
