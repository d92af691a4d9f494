"""The tools of MCP servers: which session each call gets, and what follows when that is lost."""

import asyncio
import json
from contextlib import aclosing
from functools import partial
from typing import TYPE_CHECKING, Any

from models.errors import UserError
from models.pixels import FORMATS
from rlhf.agents.episodes import Setup, StateLost
from rlhf.agents.timeouts import Timeout
from rlhf.agents.tools.base import Tool, ToolContext
from rlhf.agents.tools.mcp_config import ServerConfig, servers_in
from rlhf.chat.images import UNSHOWN
from rlhf.chat.messages import Output, function_schema
from rlhf.plugins.outages import Unavailable

if TYPE_CHECKING:
    from rlhf.agents.tools.mcp_session import Session

_FORGOTTEN = (400, 404)  # what servers answer for a session that they do not know
_TURNED_AWAY = (401, 403, 429, 503)  # so the call has not been made
_PROBE_S = 10


def mcp_tools(servers: dict[str, dict[str, Any]], entry: str, setup: Setup) -> list[Tool]:
    """The tools of the servers that an entry of `agent.tools` describes."""
    tools = []
    for name, config in servers_in(servers).items():
        server = McpServer(config, for_each_episode=setup.settings.mcp_session == "episode")
        if (key := f"{entry} {name}") not in setup.server_schemas:
            setup.server_schemas[key] = asyncio.get_event_loop().run_until_complete(server.schemas())
        for schema in setup.server_schemas[key]:
            tools.append(Tool(schema, partial(_call_tool, server, schema["function"]["name"]), config.host))
    return tools


class McpServer:
    """A server with one session at a time, which serves the process or else one episode."""

    def __init__(self, config: ServerConfig, for_each_episode: bool) -> None:
        self.config, self.for_each_episode = config, for_each_episode
        self._session: Session | None = None

    async def aclose(self) -> None:
        if self._session:
            await self._session.aclose()

    async def schemas(self) -> list[dict[str, Any]]:
        self._session = _new_session(self.config)
        try:
            return list(map(schema_of_mcp_tool, await self._session.list_tools()))
        except Unavailable as failure:
            raise UserError(str(failure)) from None
        finally:
            if self.config.url or self.for_each_episode:  # a command is slow to start again
                await self.aclose()

    async def call(self, name: str, arguments: dict[str, Any], timeout: Timeout) -> Any:
        """The tool's result. Raises `Unavailable` if the call is worth making again."""
        if not (session := self._session) or not session.is_open:
            if session and session.has_answered and self.for_each_episode:
                raise StateLost(f"the MCP server {self.config.host} has lost the episode's session")
            session = self._session = _new_session(self.config, self.for_each_episode)
        if self.config.command and self.for_each_episode:
            return await _call_alone(session, name, arguments, timeout)
        await session.connected()
        try:
            try:
                return await timeout.wait_for(session.call_tool(name, arguments))
            except TimeoutError:  # it is the tool's only if the server still answers other requests
                await session.list_tools(min(_PROBE_S, timeout.seconds))
                raise
        except Unavailable as failure:
            is_unsure = self.for_each_episode and failure.status not in _TURNED_AWAY
            if self.config.command or self.config.is_sse or failure.status in _FORGOTTEN or is_unsure:
                await session.aclose()
            if self.config.url:
                raise
        # Any of the calls under way may have crashed or blocked the command's process.
        async with aclosing(_new_session(self.config)) as alone:
            return await _call_alone(alone, name, arguments, timeout)


def _new_session(config: ServerConfig, keeps_state: bool = False) -> "Session":
    from rlhf.agents.tools.mcp_session import Session  # the SDK is slow to import

    return Session(config, keeps_state)


async def _call_tool(server: McpServer, name: str, arguments: dict[str, Any], context: ToolContext) -> Output:
    if server.for_each_episode:
        server = await context.hold(server, lambda: aclosing(McpServer(server.config, for_each_episode=True)))
    return output_of_mcp_result(await server.call(name, arguments, context.timeout))


async def _call_alone(session: "Session", name: str, arguments: dict[str, Any], timeout: Timeout) -> Any:
    """A command is the user's code. If a process of it that serves one episode ends, that is to blame."""
    await session.connected()
    try:
        return await timeout.wait_for(session.call_tool(name, arguments))
    except Unavailable as failure:
        raise UserError(str(failure)) from None


def schema_of_mcp_tool(tool: Any) -> dict[str, Any]:
    return function_schema(tool.name, tool.description, tool.input_schema)


def output_of_mcp_result(result: Any) -> Output:
    """Raises the text if the tool has reported an error."""
    if not hasattr(result, "content"):  # OpenEnv's client has unwrapped it
        return str(result)
    said = list(filter(None, map(_read_block, result.content)))
    has_text = any(getattr(block, "text", None) for block in result.content)  # which repeats the JSON
    if not has_text and (structured := getattr(result, "structured_content", None)) is not None:
        said.append(json.dumps(structured, ensure_ascii=False))
    text = "\n".join(each if isinstance(each, str) else UNSHOWN for each in said)
    if result.is_error:
        raise RuntimeError(text)
    if all(isinstance(each, str) for each in said):
        return text
    lines = [each for own in said for each in ("\n", own)][1:]
    return [{"type": "text", "text": each} if isinstance(each, str) else each for each in lines]


def _read_block(block: Any) -> str | dict[str, Any]:
    """Its text, or a content part for its image."""
    part = block.resource if block.type == "resource" else block
    is_picture = str(getattr(part, "mime_type", "")).removeprefix("image/").upper() in {*FORMATS, "JPG"}
    if block.type == "image" or (is_picture and hasattr(part, "blob")):
        return {"type": "image", "data": block.data if block.type == "image" else part.blob}
    if hasattr(part, "text"):
        return part.text
    return f"[{block.type}: {part.uri}]" if hasattr(part, "uri") else f"[{block.type}]"
