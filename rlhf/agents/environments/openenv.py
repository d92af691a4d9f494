"""Environments with `reset` and `step`, as OpenEnv and Gymnasium have them."""

import inspect
import json
import typing
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from typing import Any

from pydantic import BaseModel, ValidationError

from rlhf.agents.environments.base import Environment, InvalidAction
from rlhf.agents.tools.base import Tool, ToolContext
from rlhf.agents.tools.functions import parts_with_images
from rlhf.agents.tools.mcp import output_of_mcp_result, schema_of_mcp_tool
from rlhf.chat.images import is_encoded_image
from rlhf.chat.messages import Output

BOOKKEEPING = {"done", "reward", "metadata"}  # fields of OpenEnv's observations and actions


class OpenEnvEnvironment(Environment):
    """Each reply goes to `step`, unless the instance lists tools, as OpenEnv's MCP environments do."""

    async def begin(self, first: Any) -> None:
        self.opening, _, self.done = read_step(first)
        if hasattr(self.instance, "list_tools"):
            listed = await self.call(self.instance.list_tools)
            self.tools = [Tool(schema_of_mcp_tool(x), partial(self._call_tool, x.name)) for x in listed]
        else:
            self.separator, self.rewards = "\n\n", [0.0]

    async def step(self, reply: str) -> Output | None:
        if hasattr(self.instance, "list_tools"):
            return None
        try:
            result = await self.call(self.instance.step, _action(self.instance, reply))
        except ValidationError as error:
            raise InvalidAction(error.errors()) from None
        text, reward, self.done = read_step(result)
        self.rewards.append(float(reward or 0))
        return text

    async def _call_tool(self, name: str, arguments: dict[str, Any], _: ToolContext) -> Output:
        return output_of_mcp_result(await self.call(partial(self.instance.call_tool, name, **arguments)))


def read_step(result: Any) -> tuple[Output, float | None, bool]:
    """The observation, reward and end in an `Observation`, a `StepResult` or a tuple as Gymnasium's."""
    if isinstance(result, tuple):
        observation, reward, *flags = result if len(result) > 2 else (result[0], None)
        return _output_of(observation), reward, any(flag for flag in flags if not isinstance(flag, Mapping))
    fields = result if isinstance(result, Mapping) else getattr(result, "__dict__", {})
    return _output_of(fields.get("observation", result)), fields.get("reward"), bool(fields.get("done"))


def _output_of(observation: Any) -> Output:
    """Its images, which are the observation itself or some of its fields, and then the text of the rest."""
    if parts := _images_in(observation):
        return parts
    if observation is None or isinstance(observation, str | int | float):
        return "" if observation is None else str(observation)
    if not (isinstance(observation, Mapping) or hasattr(observation, "__dict__")):
        return _as_json(observation)
    fields = observation if isinstance(observation, Mapping) else vars(observation)
    shown = {name: value for name, value in fields.items() if name not in BOOKKEEPING and value is not None}
    images = [part for value in shown.values() for part in _images_in(value)]
    text = _text_of({name: value for name, value in shown.items() if not _images_in(value)})
    return [*images, {"type": "text", "text": text}] if images else text


def _images_in(value: Any) -> list[Any]:
    return [{"type": "image", "image": value}] if is_encoded_image(value) else parts_with_images(value)


def _text_of(shown: dict[str, Any]) -> str:
    """An observation with one text field is shown as that text, and any other as JSON."""
    if len(shown) == 1 and isinstance(text := next(iter(shown.values())), str):
        return text
    return _as_json(shown) if shown else ""


def _as_json(value: Any) -> str:
    def plain(part: Any) -> Any:
        return part.tolist() if hasattr(part, "tolist") else str(part)

    return json.dumps(value, ensure_ascii=False, default=plain)


def _action(instance: Any, reply: str) -> Any:
    """The reply as the pydantic model that `step` takes: as its only field, or else as JSON."""
    hints = []  # the type of its first parameter, and then the class's first type argument
    with suppress(NameError):
        hints = [hint for name, hint in typing.get_type_hints(instance.step).items() if name != "return"][:1]
    hints += [hint for base in getattr(instance, "__orig_bases__", ()) for hint in typing.get_args(base)[:1]]
    kind = next((each for each in hints if inspect.isclass(each) and issubclass(each, BaseModel)), None)
    if kind is None:
        return reply
    own = {name: each for name, each in kind.model_fields.items() if name not in BOOKKEEPING}
    needed = [name for name, each in own.items() if each.is_required()] or list(own)
    try:
        return kind.model_validate_json(reply)
    except ValidationError:
        if len(needed) != 1:
            raise
        return kind.model_validate({needed[0]: reply.strip()})
