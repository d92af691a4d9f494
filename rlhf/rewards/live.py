"""TRL reward functions that take `environments`. They run in the agent's process, beside the live objects."""

from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any

from rlhf.config.reward import RewardSettings
from rlhf.plugins.loading import Folder
from rlhf.plugins.outages import Unavailable, host, outage_in
from rlhf.plugins.runner import Failure
from rlhf.rewards.contracts import CONTRACTS, Context, Grade, Sample, columns_for
from rlhf.rewards.sources import Question, load_function


class LiveRewards:
    def __init__(self, settings: RewardSettings, places: Sequence[int], folder: Folder) -> None:
        """`places` says which of `reward.fn` they are."""
        self._plugins = {at: load_function(settings.entries[at], folder) for at in places}
        kwargs, self._retry_s = settings.kwargs, settings.retry_s
        self._kwargs = kwargs if isinstance(kwargs, list) else [kwargs] * len(settings.functions)

    async def grade(
        self, sample: Sample, environment: Any, state: SimpleNamespace, call: Callable[..., Awaitable[Any]]
    ) -> dict[int, Grade | Failure]:
        """Each function's result for one episode, by its place in `reward.fn`."""
        grades: dict[int, Grade | Failure] = {}
        for at, plugin in self._plugins.items():
            context = Context(columns_for(plugin.description, list(sample.prompt.columns or ())), state)
            arguments = CONTRACTS["trl"].arguments([sample], context) | {"environments": [environment]}
            request = partial(call, plugin.call, Question(1, arguments | self._kwargs[at]))
            for _ in range(2):  # the episode is blamed only for a failure that repeats
                try:
                    outcome = await host(f"reward {at}").ask(partial(_attempt, request), self._retry_s)
                except Exception as error:
                    outcome = Failure.of(error)
                if not isinstance(outcome, Failure) or outcome.outage:
                    break
            grades[at] = outcome if isinstance(outcome, Failure) else outcome[0]
        return grades


async def _attempt(request: Callable[[], Awaitable[Any]]) -> Any:
    """Any outage that a function reports is taken to be one that may pass."""
    try:
        return await request()
    except Exception as error:
        if outage := outage_in(error):
            raise Unavailable(str(outage)) from None
        raise
