"""Tools written for verl. They import three of its modules, so those are stood in for."""

import json
import sys
import uuid
from collections.abc import Callable
from contextlib import nullcontext
from importlib.util import find_spec
from types import ModuleType, SimpleNamespace
from typing import Any

from omegaconf import OmegaConf
from pydantic import BaseModel, ConfigDict

from models.errors import UserError
from models.images import Image
from rlhf.agents.tools.base import Tool, ToolContext
from rlhf.agents.tools.functions import parts_with_images, schema_of
from rlhf.chat.images import images_in
from rlhf.chat.messages import Output
from rlhf.data.columns import Row, find
from rlhf.plugins.loading import load
from rlhf.secrets import learn


class _Open(BaseModel):
    model_config = ConfigDict(extra="allow")


class ToolResponse(_Open):
    text: str | None = None
    image: list[Any] | None = None


class FunctionSchema(_Open):
    name: str


class ToolSchema(_Open):
    type: str = "function"
    function: FunctionSchema


class BaseTool:
    def __init__(self, config: dict[str, Any], tool_schema: Any = None) -> None:
        self.config, self.tool_schema = config, tool_schema
        self.tool_schema = tool_schema or self.get_openai_tool_schema()
        self.name = self.tool_schema and self.tool_schema.function.name

    def get_openai_tool_schema(self) -> Any:
        return self.tool_schema

    async def create(self, instance_id: str | None = None, **options: Any) -> tuple[str, ToolResponse]:
        return instance_id or str(uuid.uuid4()), ToolResponse()

    async def release(self, instance_id: str, **options: Any) -> None:
        """A tool without state has nothing to release."""


def function_tool(name: Any = None, *, schema: Any = None) -> Callable[..., Any]:
    """verl's decorator, with or without arguments. The function gets its tool as `verl_tool`."""

    def decorate(function: Any, name: str | None = name) -> Any:
        async def call(arguments: dict[str, Any], context: ToolContext) -> Output:
            return _read(await context.timeout.call(function, **arguments), context)

        function.verl_tool = tool = Tool(_plain(schema) if schema else schema_of(function), call)
        tool.schema["function"]["name"] = name or tool.name
        return function

    return decorate(name, None) if callable(name) else decorate


def provide_imports() -> None:
    """The decorator is always ours, since verl's keeps its tools to itself."""
    schemas: dict[str, Any] = {"OpenAIFunctionParametersSchema": _Open, "OpenAIFunctionPropertySchema": _Open}
    schemas |= {"OpenAIFunctionSchema": FunctionSchema, "OpenAIFunctionToolSchema": ToolSchema}
    modules: dict[str, dict[str, Any]] = {"verl.tools.function_tool": {"function_tool": function_tool}}
    if "verl" not in sys.modules and find_spec("verl") is None:
        schemas["ToolResponse"] = ToolResponse
        modules |= {name: {"__path__": []} for name in ("verl", "verl.tools", "verl.utils")}
        modules |= {"verl.tools.schemas": schemas, "verl.tools.base_tool": {"BaseTool": BaseTool, **schemas}}
        modules["verl.utils.rollout_trace"] = {"rollout_trace_op": lambda function: function}
    for name, members in modules.items():
        vars(sys.modules.setdefault(name, ModuleType(name))).update(members)


def configured_tools(config: dict[str, Any]) -> list[Tool]:
    """The tools of a tool config, whose references to the environment are resolved as in verl."""
    resolved: Any = OmegaConf.to_container(OmegaConf.create(config), resolve=True)
    provide_imports()
    return [_class_tool(entry) for entry in resolved["tools"]]


def _class_tool(entry: dict[str, Any]) -> Tool:
    """One instance serves all episodes."""
    module, _, class_name = entry["class_name"].rpartition(".")
    config, schema = entry.get("config") or {}, entry.get("tool_schema")
    learn(config)
    kind = load(module, [class_name])[0]
    try:
        tool = kind(config=config, tool_schema=schema and ToolSchema.model_validate(schema))
        schema = schema or _plain(tool.get_openai_tool_schema())
    except Exception as error:
        raise UserError(f"cannot make a {class_name} with a schema: {error!r}") from None

    async def call(arguments: dict[str, Any], context: ToolContext) -> Output:
        agent_data = await context.hold("agent_data", lambda: nullcontext(_agent_data(context)))
        agent_data.image_data += map(
            Image.open, images_in(context.messages, context.images)[len(agent_data.image_data) :]
        )
        options = find(agent_data.tools_kwargs, f"{schema['function']['name']}.create_kwargs", None)
        instance, _ = await tool.create(create_kwargs=options or {})
        try:
            return _read(await tool.execute(instance, arguments, agent_data=agent_data), context)
        finally:
            await tool.release(instance)

    return Tool(schema, lambda arguments, context: context.timeout.wait_for(call(arguments, context)))


def selected_by(row: Row, tools: dict[str, Tool]) -> list[Tool]:
    """The tools that a row chooses, as verl's data may; by default all."""
    if find(row, "agent_name", None) == "single_turn_agent":
        return []
    names = find(row, "extra_info.tool_selection", None)
    if names is not None and (unknown := set(names) - tools.keys()):
        raise ValueError(f"extra_info.tool_selection names {min(unknown)!r}, which agent.tools lacks")
    return [tool for name, tool in tools.items() if names is None or name in names]


def _agent_data(context: ToolContext) -> SimpleNamespace:
    """What a tool class may read of its episode. `extra_fields` lasts from one call to the next."""
    return SimpleNamespace(
        messages=context.messages,
        tools_kwargs=find(context.row, "extra_info.tools_kwargs", None) or {},
        tool_rewards=context.tool_rewards,
        image_data=[],
        extra_fields={},
        metrics={},
        request_id=uuid.uuid4().hex,
    )


def _read(value: Any, context: ToolContext) -> Output:
    """The images and the text in what a tool has returned. Any reward is noted in the context."""
    response, reward = (*value, None)[:2] if isinstance(value, tuple) else (value, None)
    if reward is not None:
        context.tool_rewards.append(float(reward))
    if parts := parts_with_images(response):
        return parts
    images = [{"type": "image", "image": x} for x in getattr(response, "image", None) or () if x is not None]
    response = (getattr(response, "text", None) or "") if hasattr(response, "text") else response
    text = json.dumps(response, ensure_ascii=False) if isinstance(response, dict) else str(response)
    return [*images, {"type": "text", "text": text}] if images else text


def _plain(schema: Any) -> dict[str, Any]:
    if isinstance(schema, dict):
        return schema
    return {"type": "function", **schema.model_dump(exclude_unset=True, exclude_none=True)}
