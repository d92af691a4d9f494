"""Reward functions that take `environments`. They run in the agent's process, beside the live objects."""

from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import Any

from models.pixels import decoded
from rlhf.config.reward import RewardSettings
from rlhf.episode import Episode
from rlhf.plugins.outages import Unavailable, host, outage_in
from rlhf.plugins.runner import Failure
from rlhf.rewards.context import Context
from rlhf.rewards.sources import columns_for, load_entry


class LiveRewards:
    def __init__(self, settings: RewardSettings, places: Sequence[int]) -> None:
        """`places` says which of `reward.fn` they are."""
        self._plugins = {at: load_entry(settings.entries[at]) for at in places}
        kwargs, self._retry_s = settings.kwargs, settings.retry_s
        self._kwargs = kwargs if isinstance(kwargs, list) else [kwargs] * len(settings.functions)

    async def grade(
        self, episode: Episode, environment: Any, context: Context, call: Callable[..., Awaitable[Any]]
    ) -> None:
        """Fill in the episode's `live_grades`, by each function's place in `reward.fn`."""
        for at, plugin in self._plugins.items():
            reward = plugin.description
            columns = columns_for(reward, list(episode.prompt.columns or ()))
            arguments = reward.question([episode], context, columns, decoded)
            arguments |= reward.taken({"environments": [environment]} | self._kwargs[at])
            request = partial(call, plugin.call, (arguments, 1))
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
