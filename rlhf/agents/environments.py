"""`agent.env`: an environment with state. TRL's has tools as methods; OpenEnv's has `reset` and `step`."""

import inspect
import json
import typing
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from contextlib import asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial, wraps
from typing import Any

from pydantic import BaseModel, ValidationError

from models.errors import UserError
from rlhf.agents.episodes import StateLost
from rlhf.agents.limits import Clock, awaited
from rlhf.agents.mcp_server import schema_of_mcp_tool, text_of_mcp_result
from rlhf.agents.tools import Result, Tool, ToolContext, function_tool, schema_of
from rlhf.data.columns import Row, find
from rlhf.plugins.loading import users_traceback
from rlhf.plugins.outages import outage_in

_BOOKKEEPING = {"done", "reward", "metadata"}  # fields of OpenEnv's observations and actions


@dataclass
class Live:
    """An environment in one episode."""

    instance: Any
    clock: Clock
    opening: str = ""  # what `reset` has said
    is_stepped: bool = False  # each reply is an action
    tools: list[Tool] = field(default_factory=list)
    done: bool = False
    rewards: list[float] = field(default_factory=list)
    has_timed_out: bool = False  # so a call may still be running, and change the instance at any time

    async def call(self, function: Callable[..., Any], /, *arguments: Any) -> Any:
        """Call a reward function that reads the instance."""
        try:
            return await self.clock.call(function, *arguments)
        except TimeoutError:
            self.has_timed_out = True
            raise

    async def call_tool(self, name: str, arguments: dict[str, Any], _: ToolContext) -> Result:
        """As OpenEnv's MCP environments have it."""
        call = partial(self.instance.call_tool, name, **arguments)
        return Result(text_of_mcp_result(await _call(self.clock, call)))

    async def step(self, reply: str) -> str:
        """The next observation's text. Raises `ValidationError` if the reply is no action."""
        return self.observed(await _call(self.clock, self.instance.step, _action(self.instance, reply)))

    def observed(self, result: Any) -> str:
        """Takes an `Observation`, a `StepResult` or a tuple as Gymnasium's, and returns its text."""
        if isinstance(result, tuple):
            observation, reward, *flags = result if len(result) > 2 else (result[0], None)
            self.done = any(flag for flag in flags if not isinstance(flag, Mapping))
        else:
            fields = result if isinstance(result, Mapping) else getattr(result, "__dict__", {})
            observation, reward = fields.get("observation", result), fields.get("reward")
            self.done = bool(fields.get("done"))
        if reward is not None:
            self.rewards.append(float(reward))
        if observation is None or isinstance(observation, str | int | float):
            return "" if observation is None else str(observation)
        if not (isinstance(observation, Mapping) or hasattr(observation, "__dict__")):
            return _as_json(observation)
        fields = observation if isinstance(observation, Mapping) else vars(observation)
        shown = {
            name: value for name, value in fields.items() if name not in _BOOKKEEPING and value is not None
        }
        if len(shown) == 1 and isinstance(text := next(iter(shown.values())), str):
            return text
        return _as_json(shown) if shown else ""

    async def reward(self) -> float | None:
        if hasattr(self.instance, "get_reward"):
            self.rewards.append(float(await _call(self.clock, self.instance.get_reward)))
        return sum(self.rewards) if self.rewards or self.is_stepped else None


class Environments:
    def __init__(self, factories: Any, clock: Clock) -> None:
        """A class or another function without arguments, or a dict of them by the column `environment`."""
        self._factories, self._clock = factories, clock
        self._idle: dict[Callable, list[Any]] = defaultdict(list)
        for factory in factories.values() if isinstance(factories, Mapping) else [factories]:
            if not callable(factory) or (inspect.isclass(factory) and not hasattr(factory, "reset")):
                raise UserError(f"agent.env: {factory!r:.80} is no class with a method `reset`")

    @asynccontextmanager
    async def playing(self, row: Row, seed: int) -> AsyncIterator[Live]:
        """TRL's environments are used again, unless the episode had a failure or a timeout."""
        factory, clock = self._factory_for(row), self._clock
        instance = self._idle[factory].pop() if self._idle[factory] else await _start(clock, factory)
        live, is_kept = Live(instance, clock), False
        try:
            parameters = inspect.signature(instance.reset).parameters
            takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
            given = {"seed": seed % 2**31} if takes_any or "seed" in parameters else {}
            given |= {name: value for name, value in row.items() if takes_any or name in parameters}
            result = await _start(clock, instance.reset, **given)
            live.opening = live.observed(result)
            live.rewards.clear()
            is_trls = isinstance(result, str | None) and not _has_plain_step(instance)
            if is_trls:
                live.tools = [function_tool(_method(instance, name)) for name in _tool_names(instance)]
            elif hasattr(instance, "list_tools"):
                listed = await _call(clock, instance.list_tools)
                live.tools = [Tool(schema_of_mcp_tool(x), partial(live.call_tool, x.name)) for x in listed]
            else:
                live.is_stepped = True
            yield live
            if is_kept := is_trls and not live.has_timed_out:
                self._idle[factory].append(instance)
        finally:
            if not is_kept and "close" not in [tool.name for tool in live.tools]:
                with suppress(Exception):
                    await clock.call(instance.close)

    def _factory_for(self, row: Row) -> Callable:
        if not isinstance(self._factories, Mapping):
            return self._factories
        if (name := find(row, "environment", None)) not in self._factories:
            raise UserError(
                f"the column 'environment' is {name!r}; agent.env has {', '.join(self._factories)}"
            )
        return self._factories[name]


async def _start(clock: Clock, function: Callable[..., Any], /, **options: Any) -> Any:
    """The model has no part in a failure here. A full server is the usual one, and has no type of its own."""
    try:
        return await clock.call(function, **options)
    except Exception as error:
        raise StateLost(f"agent.env does not start: {users_traceback(error)}") from None


async def _call(clock: Clock, function: Callable[..., Any], /, *arguments: Any) -> Any:
    with _noticing_outages():
        return await clock.call(function, *arguments)


@contextmanager
def _noticing_outages() -> Iterator[None]:
    """An environment that cannot reach its server may have lost its state there."""
    try:
        yield
    except BrokenPipeError:  # of a program that it has started, which may be the model's
        raise
    except Exception as error:
        if outage := error if isinstance(error, ConnectionError) else outage_in(error):
            raise StateLost(f"agent.env: {outage!r}") from None
        raise


def _as_json(value: Any) -> str:
    def plain(part: Any) -> Any:
        return part.tolist() if hasattr(part, "tolist") else str(part)

    return json.dumps(value, ensure_ascii=False, default=plain)


def _tool_names(instance: Any) -> list[str]:
    members = inspect.getmembers(type(instance), inspect.isfunction)
    return [name for name, _ in members if not name.startswith("_") and name not in ("reset", "get_reward")]


def _method(instance: Any, name: str) -> Callable:
    """The method of an environment in TRL's form. As a tool, a Gymnasium `step` would lose its rewards."""
    method = getattr(instance, name)

    @wraps(method)
    async def tool(**arguments: Any) -> Any:
        with _noticing_outages():
            result = await awaited(method, **arguments)
        if name == "step" and (hasattr(result, "done") or (isinstance(result, tuple) and len(result) > 2)):
            raise UserError(
                "agent.env: `step` returns a step's result, but was taken for a tool, as in TRL. To have "
                "each reply go to `step`, let `reset` return (observation, info)"
            )
        return result

    return tool


def _has_plain_step(instance: Any) -> bool:
    """In TRL's form `step` is a tool like any other, and so has a schema."""
    try:
        return hasattr(instance, "step") and not schema_of(instance.step)
    except UserError:
        return True


def _action(instance: Any, reply: str) -> Any:
    """The reply as the pydantic model that `step` takes: as its only field, or else as JSON."""
    hints = []  # the type of its first parameter, and then the class's first type argument
    with suppress(NameError):
        hints = [hint for name, hint in typing.get_type_hints(instance.step).items() if name != "return"][:1]
    hints += [hint for base in getattr(instance, "__orig_bases__", ()) for hint in typing.get_args(base)[:1]]
    kind = next((each for each in hints if inspect.isclass(each) and issubclass(each, BaseModel)), None)
    if kind is None:
        return reply
    own = {name: each for name, each in kind.model_fields.items() if name not in _BOOKKEEPING}
    needed = [name for name, each in own.items() if each.is_required()] or list(own)
    try:
        return kind.model_validate_json(reply)
    except ValidationError:
        if len(needed) != 1:
            raise
        return kind.model_validate({needed[0]: reply.strip()})
