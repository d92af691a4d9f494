"""Tools written for verl. They import three of its modules, so those are stood in for."""

import json
import sys
import uuid
from collections.abc import Callable
from dataclasses import dataclass, field
from importlib.util import find_spec
from types import ModuleType
from typing import Any

from pydantic import BaseModel, ConfigDict

from models.errors import UserError
from rlhf.data.columns import Row, find

MARK = "_verl_tool"  # on a decorated function: its name and its schema, where given


@dataclass
class AgentData:
    """What a verl tool may read of its episode. `extra_fields` lasts from one call to the next."""

    messages: list[dict[str, Any]] = field(default_factory=list)
    tools_kwargs: dict[str, Any] = field(default_factory=dict)
    tool_rewards: list[float] = field(default_factory=list)
    extra_fields: dict[str, Any] = field(default_factory=dict)
    metrics: dict[str, Any] = field(default_factory=dict)
    request_id: str = field(default_factory=lambda: uuid.uuid4().hex)


class _Open(BaseModel):
    model_config = ConfigDict(extra="allow")


class ToolResponse(_Open):
    text: str | None = None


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
    """verl's decorator, with or without arguments."""

    def mark(function: Any, name: str | None = name) -> Any:
        setattr(function, MARK, {"name": name, "schema": schema and _plain(schema)})
        return function

    return mark(name, None) if callable(name) else mark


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


def build(kind: Any, config: dict[str, Any], schema: dict[str, Any] | None) -> tuple[Any, dict[str, Any]]:
    """The one instance that serves all episodes, and its schema."""
    try:
        tool = kind(config=config, tool_schema=schema and ToolSchema.model_validate(schema))
        return tool, schema or _plain(tool.get_openai_tool_schema())
    except Exception as error:
        raise UserError(f"cannot make a {kind.__name__} with a schema: {error!r}") from None


async def call(
    tool: Any, name: str, arguments: dict[str, Any], row: Row, episode: AgentData
) -> tuple[str, float | None]:
    options = find(row, f"extra_info.tools_kwargs.{name}.create_kwargs", None) or {}
    instance, _ = await tool.create(create_kwargs=options)
    try:
        return read(await tool.execute(instance, arguments, agent_data=episode))
    finally:
        await tool.release(instance)


def read(value: Any) -> tuple[str, float | None]:
    """The text and the reward in what a tool has returned."""
    response, reward = (*value, None)[:2] if isinstance(value, tuple) else (value, None)
    response = (getattr(response, "text", None) or "") if hasattr(response, "text") else response
    text = json.dumps(response, ensure_ascii=False) if isinstance(response, dict) else str(response)
    return text, None if reward is None else float(reward)


def _plain(schema: Any) -> dict[str, Any]:
    if isinstance(schema, dict):
        return schema
    return {"type": "function", **schema.model_dump(exclude_unset=True, exclude_none=True)}
