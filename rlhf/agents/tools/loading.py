"""From the entries of `agent.tools` to tools, each through the adapter for its convention."""

import inspect
import json
from pathlib import Path

import yaml
from omegaconf.errors import OmegaConfBaseException

from models.errors import UserError, naming
from rlhf.agents.episodes import Setup
from rlhf.agents.tools import verl
from rlhf.agents.tools.base import Tool, by_name
from rlhf.agents.tools.functions import function_tool
from rlhf.agents.tools.mcp import mcp_tools
from rlhf.agents.tools.sandbox import SANDBOX_TOOLS, sandbox_tool
from rlhf.config.agent import is_config, is_url
from rlhf.plugins.loading import load
from rlhf.secrets import masked


def load_tools(setup: Setup) -> dict[str, Tool]:
    tools: list[Tool] = []
    for entry in setup.settings.tool_entries:
        with naming(f"agent.tools: {masked(entry)}"):
            if not (found := _tools_of(entry, setup)):
                raise UserError("it has no tools")
        tools += found
    return by_name(tools)


def _tools_of(entry: str, setup: Setup) -> list[Tool]:
    if entry in SANDBOX_TOOLS:
        return [sandbox_tool(entry)]
    return _from_config(entry, setup) if is_url(entry) or is_config(entry) else _from_python(entry)


def _from_python(entry: str) -> list[Tool]:
    """The named function; or those in `__all__`, those with verl's decorator, or all public ones."""
    place, _, name = entry.partition(":")
    verl.provide_imports()
    members = load(place, ["__dict__"])[0]
    if name:
        chosen = load(place, [name])[0]
        functions = list(chosen) if isinstance(chosen, list | tuple) else [chosen]
    elif "__all__" in members:
        functions = [members[each] for each in members["__all__"]]
    else:
        routines = dict.fromkeys(filter(inspect.isroutine, members.values()))  # also those with a cache
        own = [each for each in routines if getattr(each, "__module__", None) == members["__name__"]]
        public = [each for each in own if not each.__name__.startswith("_")]
        functions = [each for each in own if hasattr(each, "verl_tool")] or public
    return [getattr(each, "verl_tool", None) or function_tool(each) for each in functions]


def _from_config(entry: str, setup: Setup) -> list[Tool]:
    """The tools of MCP servers, for which a URL is short, or those of verl's tool config."""
    try:
        if is_url(entry):
            config = {"servers": {"url": {"url": entry}}}
        else:
            parse = json.loads if entry.endswith(".json") else yaml.safe_load
            config = parse(Path(entry).expanduser().read_bytes())
        if servers := config.get("mcpServers") or config.get("servers"):
            return mcp_tools(servers, entry, setup)
        return verl.configured_tools(config)
    except (OSError, ValueError, yaml.YAMLError, OmegaConfBaseException) as error:
        raise UserError(f"cannot read it: {error}") from None
    except (KeyError, TypeError, AttributeError):
        raise UserError(
            "it must hold `mcpServers`, `servers`, or verl's `tools` with a `class_name` each"
        ) from None
