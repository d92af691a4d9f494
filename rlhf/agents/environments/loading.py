"""From `agent.env` to each episode's environment, through the adapter for its convention."""

import inspect
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager, suppress
from typing import Any

from models.errors import UserError, naming
from rlhf.agents.environments import trl
from rlhf.agents.environments.base import Environment
from rlhf.agents.environments.openenv import OpenEnvEnvironment
from rlhf.agents.environments.openenv_server import OpenEnvServer
from rlhf.agents.episodes import Setup, StateLost
from rlhf.agents.timeouts import Timeout
from rlhf.config.agent import is_url
from rlhf.data.columns import Row, find
from rlhf.plugins.loading import load, users_traceback
from rlhf.secrets import masked


def load_environments(entry: str, setup: Setup) -> "Environments | OpenEnvServer":
    """What `agent.env` names. Its `open` gives an episode its environment."""
    if is_url(entry):
        return OpenEnvServer(entry, setup)
    place, _, name = entry.partition(":")
    with naming(f"agent.env: {masked(entry)}"):
        if not name:
            raise UserError("write it as file.py:Class, or as the URL of an OpenEnv server")
        factories = load(place, [name])[0]
    return Environments(factories)


class Environments:
    def __init__(self, factories: Any) -> None:
        """A class or another function without arguments, or a dict of them by the column `environment`."""
        self._factories = factories
        self._idle: dict[Callable, list[Any]] = defaultdict(list)
        for factory in factories.values() if isinstance(factories, Mapping) else [factories]:
            if not callable(factory) or (inspect.isclass(factory) and not hasattr(factory, "reset")):
                raise UserError(f"agent.env: {factory!r:.80} is no class with a method `reset`")

    @asynccontextmanager
    async def open(self, row: Row, seed: int, timeout: Timeout) -> AsyncIterator[Environment]:
        """An episode's environment. TRL's are used again, unless the episode had a failure or a timeout."""
        factory = self._factory_for(row)
        instance = self._idle[factory].pop() if self._idle[factory] else await _start(timeout, factory)
        environment, is_kept = Environment(instance, timeout), False
        try:
            first = await _start(timeout, instance.reset, **_taken_by(instance.reset, {"seed": seed, **row}))
            if is_trls := trl.has_trls_form(instance, first):
                environment = Environment(instance, timeout, first or "", tools=trl.tools_of(instance))
            else:
                environment = OpenEnvEnvironment(instance, timeout)
                await environment.begin(first)
            yield environment
            if is_kept := is_trls and not timeout.has_expired:
                self._idle[factory].append(instance)
        finally:
            if not is_kept and "close" not in [tool.name for tool in environment.tools]:
                with suppress(Exception):
                    await timeout.call(instance.close)

    def _factory_for(self, row: Row) -> Callable:
        if not isinstance(self._factories, Mapping):
            return self._factories
        if (name := find(row, "environment", None)) not in self._factories:
            raise UserError(
                f"the column 'environment' is {name!r}; agent.env has {', '.join(self._factories)}"
            )
        return self._factories[name]


def _taken_by(function: Callable[..., Any], options: dict[str, Any]) -> dict[str, Any]:
    parameters = inspect.signature(function).parameters
    takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    return {name: value for name, value in options.items() if takes_any or name in parameters}


async def _start(timeout: Timeout, function: Callable[..., Any], /, **options: Any) -> Any:
    """The model has no part in a failure here. A full server is the usual one, and has no type of its own."""
    try:
        return await timeout.call(function, **options)
    except Exception as error:
        raise StateLost(f"agent.env does not start: {users_traceback(error)}") from None
