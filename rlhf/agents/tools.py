"""From `agent.tools` to tools: Python functions, MCP servers and verl's tool config."""

import asyncio
import inspect
import json
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException
from transformers.utils import get_json_schema

from models.errors import UserError
from rlhf.agents import verl_tools
from rlhf.agents.episodes import Setup
from rlhf.agents.limits import Clock
from rlhf.agents.mcp_config import servers_in
from rlhf.agents.mcp_server import McpServer, Sessions, text_of_mcp_result
from rlhf.chat.messages import text_of
from rlhf.config.agent import is_config, is_url
from rlhf.data.columns import Row
from rlhf.plugins.loading import Folder
from rlhf.secrets import learn, masked


class Result(NamedTuple):
    text: str
    reward: float | None = None  # verl's tools give one


class ToolContext(NamedTuple):
    """What a tool has of the episode that calls it."""

    row: Row
    clock: Clock  # within whose limit the tool runs
    sessions: Sessions
    agent_data: verl_tools.AgentData


@dataclass(frozen=True)
class Tool:
    schema: dict[str, Any]  # OpenAI's
    call: Callable[[dict[str, Any], ToolContext], Awaitable[Result]]  # given the arguments
    host: str | None = None  # the server that it shares with other tools, whose outage pauses them all

    @property
    def name(self) -> str:
        return self.schema["function"]["name"]


def by_name(tools: Iterable[Tool]) -> dict[str, Tool]:
    named: dict[str, Tool] = {}
    for tool in tools:
        if named.setdefault(tool.name, tool) is not tool:
            raise UserError(f"two tools are called {tool.name}; rename one")
    return named


def load_tools(entry: str, folder: Folder, setup: Setup) -> list[Tool]:
    try:
        if is_url(entry):
            tools = _from_mcp({"url": {"url": entry}}, entry, setup)
        elif is_config(entry):
            tools = _from_config(entry, folder, setup)
        else:
            tools = _from_python(entry, folder)
        if not tools:
            raise UserError("it has no tools")
    except UserError as error:
        raise UserError(f"agent.tools: {masked(entry)}: {error}") from None
    return tools


def _from_python(entry: str, folder: Folder) -> list[Tool]:
    """The named function; or those in `__all__`, those with verl's decorator, or all public ones."""
    place, _, name = entry.partition(":")
    verl_tools.provide_imports()
    members = folder.load(place, ["__dict__"])[0]
    if name:
        chosen = folder.load(place, [name])[0]
        functions = list(chosen) if isinstance(chosen, list | tuple) else [chosen]
    elif "__all__" in members:
        functions = [members[each] for each in members["__all__"]]
    else:
        routines = dict.fromkeys(filter(inspect.isroutine, members.values()))  # also those with a cache
        own = [each for each in routines if getattr(each, "__module__", None) == members["__name__"]]
        public = [each for each in own if not each.__name__.startswith("_")]
        functions = [each for each in own if hasattr(each, verl_tools.MARK)] or public
    return [function_tool(each) for each in functions]


def function_tool(function: Callable[..., Any]) -> Tool:
    as_in_verl = getattr(function, verl_tools.MARK, None)
    schema = (as_in_verl or {}).get("schema") or schema_of(function)
    if as_in_verl and as_in_verl["name"]:
        schema["function"]["name"] = as_in_verl["name"]

    async def call(arguments: dict[str, Any], context: ToolContext) -> Result:
        value = await context.clock.call(function, **arguments)
        if as_in_verl:
            return Result(*verl_tools.read(value))
        is_parts = (
            isinstance(value, list)
            and value
            and all(isinstance(each, dict) and "type" in each and "text" in each for each in value)
        )
        return Result(text_of(value) if is_parts else str(value))

    return Tool(schema, call)


def schema_of(function: Callable[..., Any]) -> dict[str, Any]:
    try:
        return get_json_schema(function)
    except Exception as error:  # its errors share no base
        raise UserError(
            f"{getattr(function, '__name__', function)} needs type hints and a Google-style docstring to "
            f"be a tool, or a leading _ to be none: {error}"
        ) from None


def _from_config(entry: str, folder: Folder, setup: Setup) -> list[Tool]:
    path = Path(entry).expanduser()
    try:
        config: Any = (json.loads if path.suffix == ".json" else yaml.safe_load)(path.read_bytes())
        if servers := config.get("mcpServers") or config.get("servers"):
            return _from_mcp(servers, entry, setup)
        config = OmegaConf.to_container(OmegaConf.create(config), resolve=True)  # as verl reads it
        entries = [
            (each["class_name"], each.get("config") or {}, each.get("tool_schema"))
            for each in config["tools"]
        ]
    except (OSError, ValueError, yaml.YAMLError, OmegaConfBaseException) as error:
        raise UserError(f"cannot read it: {error}") from None
    except (KeyError, TypeError, AttributeError):
        raise UserError(
            "it must hold `mcpServers`, `servers`, or verl's `tools` with a `class_name` each"
        ) from None
    verl_tools.provide_imports()
    tools = []
    for class_name, settings, schema in entries:
        learn(settings)
        module, _, name = class_name.rpartition(".")
        tool, schema = verl_tools.build(folder.load(module, [name])[0], settings, schema)
        tools.append(Tool(schema, partial(_call_verl, tool, schema["function"]["name"])))
    return tools


async def _call_verl(tool: Any, name: str, arguments: dict[str, Any], context: ToolContext) -> Result:
    call = verl_tools.call(tool, name, arguments, context.row, context.agent_data)
    return Result(*await context.clock.limited(call))


def _from_mcp(servers: dict[str, dict[str, Any]], entry: str, setup: Setup) -> list[Tool]:
    tools = []
    for name, config in servers_in(servers).items():
        server = McpServer(config, for_each_episode=setup.settings.mcp_session == "episode")
        if (key := f"{entry} {name}") not in setup.mcp_tools:
            setup.mcp_tools[key] = asyncio.get_event_loop().run_until_complete(server.schemas())
        for schema in setup.mcp_tools[key]:
            tools.append(Tool(schema, partial(_call_mcp, server, schema["function"]["name"]), config.host))
    return tools


async def _call_mcp(server: McpServer, name: str, arguments: dict[str, Any], context: ToolContext) -> Result:
    return Result(text_of_mcp_result(await server.call(name, arguments, context.clock, context.sessions)))
