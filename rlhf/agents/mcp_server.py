"""Calls of an MCP server's tools: which session each gets, and what follows when that is lost."""

import json
from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager
from typing import Any

from models.errors import UserError
from rlhf.agents.episodes import StateLost
from rlhf.agents.limits import Clock
from rlhf.agents.mcp_config import ServerConfig
from rlhf.agents.mcp_session import Session, TransportFailure

type Sessions = dict["McpServer", Session]

_FORGOTTEN = (400, 404)  # what servers answer for a session that they do not know
_TURNED_AWAY = (401, 403, 429, 503)  # so the call has not been made
_PROBE_S = 10


class McpServer:
    def __init__(self, config: ServerConfig, for_each_episode: bool) -> None:
        self.config, self._for_each_episode = config, for_each_episode
        self._shared: Sessions = {}

    async def schemas(self) -> list[dict[str, Any]]:
        session = self._shared[self] = Session(self.config)
        try:
            return list(map(schema_of_mcp_tool, await session.list_tools()))
        except TransportFailure as failure:
            raise UserError(str(failure)) from None
        finally:
            if self.config.url or self._for_each_episode:  # a command is slow to start again
                await session.aclose()

    async def call(self, name: str, arguments: dict[str, Any], clock: Clock, own: Sessions) -> Any:
        """Raises a `TransportFailure` if the call is worth making again. `own` has the episode's sessions."""
        sessions = own if self._for_each_episode else self._shared
        if not (session := sessions.get(self)) or not session.is_open:
            if session and session.has_answered and self._for_each_episode:
                raise StateLost(f"the MCP server {self.config.host} has lost the episode's session")
            session = sessions[self] = Session(self.config, self._for_each_episode)
        if self.config.command and self._for_each_episode:
            return await _call_alone(session, name, arguments, clock)
        await session.connected()
        try:
            return await _call(session, name, arguments, clock)
        except TransportFailure as failure:
            is_unsure = self._for_each_episode and failure.status not in _TURNED_AWAY
            if self.config.command or self.config.is_sse or failure.status in _FORGOTTEN or is_unsure:
                await session.aclose()
            if self.config.url:
                raise
        # Any of the calls under way may have crashed or blocked the command's process.
        async with aclosing(Session(self.config)) as alone:
            return await _call_alone(alone, name, arguments, clock)


@asynccontextmanager
async def episode_sessions() -> AsyncIterator[Sessions]:
    sessions: Sessions = {}
    try:
        yield sessions
    finally:
        for session in sessions.values():
            await session.aclose()


async def _call(session: Session, name: str, arguments: dict[str, Any], clock: Clock) -> Any:
    """A timeout is the tool's only if the server still answers other requests."""
    try:
        return await clock.limited(session.call_tool(name, arguments))
    except TimeoutError:
        await session.list_tools(min(_PROBE_S, clock.limit_s))
        raise


async def _call_alone(session: Session, name: str, arguments: dict[str, Any], clock: Clock) -> Any:
    """A command is the user's code. If a process of it that serves one episode ends, that is to blame."""
    await session.connected()
    try:
        return await clock.limited(session.call_tool(name, arguments))
    except TransportFailure as failure:
        raise UserError(str(failure)) from None


def schema_of_mcp_tool(tool: Any) -> dict[str, Any]:
    function = {"name": tool.name, "description": tool.description or "", "parameters": tool.input_schema}
    return {"type": "function", "function": function}


def text_of_mcp_result(result: Any) -> str:
    """Raises the text if the tool has reported an error."""
    if not hasattr(result, "content"):  # OpenEnv's client has unwrapped it
        return str(result)
    texts = list(filter(None, map(_text_of_block, result.content)))
    has_text = any(getattr(block, "text", None) for block in result.content)  # which repeats the JSON
    if not has_text and (structured := getattr(result, "structured_content", None)) is not None:
        texts.append(json.dumps(structured, ensure_ascii=False))
    if result.is_error:
        raise RuntimeError("\n".join(texts))
    return "\n".join(texts)


def _text_of_block(block: Any) -> str:
    part = block.resource if block.type == "resource" else block
    if hasattr(part, "text"):
        return part.text
    return f"[{block.type}: {part.uri}]" if hasattr(part, "uri") else f"[{block.type}]"
