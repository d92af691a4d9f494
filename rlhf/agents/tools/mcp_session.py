"""One session with an MCP server, over the official SDK. What its transport fails in becomes an outage."""

import asyncio
import json
from contextlib import AsyncExitStack, suppress
from typing import Any

import httpx2
import mcp
from mcp import types
from mcp.client.sse import sse_client
from mcp.client.streamable_http import streamable_http_client
from mcp.shared.exceptions import ConnectionClosedError, MCPError
from pydantic import ValidationError

from rlhf.agents.tools.mcp_config import ServerConfig
from rlhf.plugins.outages import Unavailable

START_S = 120
_CONNECT_S = _CLOSE_S = 10
_MAX_EVENT_BYTES = 64 << 20  # a tool's result, where it is streamed


class Session:
    """A task of its own holds it open, since the SDK wants a client left by the task that has entered it."""

    def __init__(self, server: ServerConfig, keeps_state: bool = False) -> None:
        self._server, self._keeps_state = server, keeps_state
        self._client: asyncio.Future[mcp.Client] = asyncio.Future()
        self._holder = asyncio.create_task(self._hold())
        self._failure: Unavailable | None = None  # that has ended it
        self.has_answered = False  # a tool call, so that it may have state

    @property
    def is_open(self) -> bool:
        return not (self._holder.done() or self._holder.cancelling())

    async def aclose(self) -> None:
        if self.is_open:
            self._holder.cancel()
        await asyncio.wait([self._holder], timeout=_CLOSE_S)

    async def connected(self) -> mcp.Client:
        either: list[asyncio.Future[Any]] = [self._client, self._holder]
        await asyncio.wait(either, timeout=START_S, return_when=asyncio.FIRST_COMPLETED)
        if self._client.done() and self.is_open:
            return self._client.result()
        await self.aclose()
        raise self._failure or self.failure("cannot be reached")

    async def list_tools(self, limit_s: float = START_S) -> list[Any]:
        client = await self.connected()
        try:
            async with asyncio.timeout(limit_s):
                pages = [await client.list_tools()]
                while pages[-1].next_cursor:
                    pages.append(await client.list_tools(cursor=pages[-1].next_cursor))
        except Exception as error:
            raise self._failure_behind(error, "does not list its tools") from None
        return [tool for page in pages for tool in page.tools]

    async def call_tool(self, name: str, arguments: dict[str, Any]) -> Any:
        """Any error but `Unavailable` is the server's answer to this call."""
        client = await self.connected()
        try:
            result = await client.call_tool(name, arguments)
        except ValidationError as error:
            first, *others = error.errors()
            if others or (first["type"], first["loc"]) != ("missing", ("content",)):
                raise self.failure(f"gave a result of {name} that cannot be read") from None
            # Some servers send only `structuredContent`, though the protocol asks for both.
            result = types.CallToolResult.model_validate({**first["input"], "content": []})
        except Exception as error:
            is_garbled = isinstance(error, MCPError) and error.code == types.PARSE_ERROR
            if is_garbled or isinstance(error, ConnectionClosedError) or not self.is_open:
                raise self._failure_behind(error, f"was lost during a call of {name}") from None
            raise
        self.has_answered = True
        return result

    def failure(self, text: str, retry_after: str = "", status: int | None = None) -> Unavailable:
        return Unavailable(f"the MCP server {self._server.host} {text}", retry_after, status)

    def _failure_behind(self, error: BaseException, text: str) -> Unavailable:
        """Of other errors only the type is named, since their texts may hold the URL or a header."""
        if isinstance(cause := _first_cause(error), Unavailable):
            return cause
        return self._failure or self.failure(f"{text}: {type(cause).__name__}")

    async def _hold(self) -> None:
        # The protocol's version of 2026 has neither SSE nor sessions over HTTP.
        mode = "legacy" if self._server.is_sse or (self._keeps_state and self._server.url) else "auto"
        try:
            async with AsyncExitStack() as stack:
                transport = await self._transport(stack)
                client = mcp.Client(transport, mode=mode, cache=None, validate_tool_results=False)
                self._client.set_result(await stack.enter_async_context(client))
                await asyncio.Event().wait()
        except Exception as error:
            self._failure = self._failure_behind(error, "cannot be reached")

    async def _transport(self, stack: AsyncExitStack) -> Any:
        server = self._server
        if server.command:
            return mcp.StdioServerParameters(**server.model_dump(include={"command", "args", "env", "cwd"}))
        http = httpx2.AsyncClient(
            headers=server.headers,
            timeout=httpx2.Timeout(None, connect=_CONNECT_S),  # `agent.timeout_s` bounds a call
            limits=httpx2.Limits(max_connections=None),
            event_hooks={"response": [self._require_answer]},
        )
        options: dict[str, Any] = {"max_sse_event_size": _MAX_EVENT_BYTES}
        if server.is_sse:
            return sse_client(server.url, httpx_client_factory=lambda *_, **__: http, **options)
        await stack.enter_async_context(http)
        return streamable_http_client(
            server.url, http_client=http, keep_open_on_network_error=True, **options
        )

    async def _require_answer(self, response: httpx2.Response) -> None:
        """mcp 2.4 reports a gateway's 502 like an error of the tool. It passes a network error on as such."""
        if await _is_for_the_sdk(response, self._server.is_sse):
            return
        status, kind = response.status_code, response.headers.get("content-type", "no content type")
        retry_after = response.headers.get("retry-after", "")
        failure = self.failure(f"answered {status} with {kind}", retry_after, status)
        if self._server.is_sse:  # where the SDK stops sending, and leaves the calls waiting
            self._failure = failure
            self._holder.cancel()
        raise httpx2.RequestError(str(failure)) from failure


async def _is_for_the_sdk(response: httpx2.Response, is_sse: bool) -> bool:
    """Whether it is the MCP server's own answer to what it was sent, good or bad."""
    request, status = response.request, response.status_code
    if request.method != "POST":  # the stream of events, which only SSE cannot do without
        return not (is_sse and response.is_error)
    kind = response.headers.get("content-type", "").lower()
    if not response.is_error:
        return is_sse or status != 200 or kind.startswith(("application/json", "text/event-stream"))
    sent = json.loads(request.content)
    if is_sse or "id" not in sent:
        return not is_sse
    if sent.get("method") == "server/discover" or status == 413:  # an older server; the call is too large
        return True
    with suppress(ValueError, LookupError, TypeError):
        code = json.loads(await response.aread())["error"]["code"]
        own = types.INVALID_PARAMS, types.HEADER_MISMATCH, types.UNSUPPORTED_PROTOCOL_VERSION
        return status == 400 and code in own
    return False


def _first_cause(error: BaseException) -> BaseException:
    """What has led to the error, through any groups. The errors of `Session.failure` have no cause."""
    cause = error.exceptions[0] if isinstance(error, BaseExceptionGroup) else error.__cause__
    return _first_cause(cause) if isinstance(cause, Exception) else error
