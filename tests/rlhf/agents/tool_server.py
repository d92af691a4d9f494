"""An MCP server of the official SDK on loopback, behind a gateway that fails when it is told to."""

import asyncio
import json
import socket
import threading
import time
from collections import Counter

import uvicorn
from mcp import types
from mcp.server.mcpserver import Context, MCPServer
from starlette.requests import Request
from starlette.responses import JSONResponse, PlainTextResponse

from tests.cluster import wait_until


def _server(prefix):
    server, counts = MCPServer("own"), Counter()

    @server.tool(f"{prefix}shout")
    async def shout(text: str) -> str:
        """The text in capitals."""
        await asyncio.sleep(60 * (text == "slow"))
        return text.upper()

    @server.tool(f"{prefix}count")
    def count(text: str, context: Context) -> int:
        """How often this session has called it."""
        counts[session := context.headers["mcp-session-id"]] += 1
        return counts[session]

    @server.tool(f"{prefix}fetch")
    def fetch(text: str) -> types.CallToolResult:
        """A result of the kind that is named."""
        file = types.TextResourceContents(uri="file:///a", text="inside")
        blocks = {
            "resource": [types.EmbeddedResource(type="resource", resource=file)],
            "link": [types.ResourceLink(type="resource_link", name="b", uri="file:///b")],
            "structured": [],
        }[text]
        return types.CallToolResult(content=blocks, structured_content=None if blocks else {"a": 1})

    return server


class ToolServer:
    """`fault(arguments)` gives the status with which the gateway answers a call, or None to pass it on."""

    def __init__(self, fault=lambda arguments: None, sse=False, key=None):
        self._fault, self._sse, self._key, self._port = fault, sse, key, 0
        self.sessions = 0

    def __enter__(self):
        listener = socket.create_server(("127.0.0.1", self._port))
        self._port, own = listener.getsockname()[1], _server("sse_" * self._sse)
        self._app = own.sse_app() if self._sse else own.streamable_http_app()
        self.url = f"http://127.0.0.1:{self._port}/{'sse' if self._sse else 'mcp'}"
        options = {"interface": "asgi3", "log_level": "critical", "timeout_graceful_shutdown": 0}
        self._uvicorn = uvicorn.Server(uvicorn.Config(self._gateway, **options))
        self._thread = threading.Thread(target=self._uvicorn.run, args=[[listener]], daemon=True)
        self._thread.start()
        wait_until(lambda: self._uvicorn.started)
        return self

    def __exit__(self, *exception):
        self._uvicorn.should_exit = True
        self._thread.join(30)

    def restart(self):
        """It refuses connections for a moment, and then knows no session."""
        self.__exit__()
        time.sleep(0.3)
        self.__enter__()

    async def _gateway(self, scope, receive, send):
        if scope["type"] != "http" or scope["method"] != "POST":
            return await self._app(scope, receive, send)
        request = Request(scope, receive)
        unread = [{"type": "http.request", "body": await request.body()}]
        sent, status = json.loads(unread[0]["body"]), None
        self.sessions += sent.get("method") == "initialize"
        if request.headers.get("x-key") != self._key:
            status = 401
        elif sent.get("method") == "server/discover":  # as a server from before 2026, which has sessions
            status = 400
        elif sent.get("method") == "tools/call":
            status = self._fault(sent["params"].get("arguments") or {})
        if sent.get("params", {}).get("arguments") == {"text": "bare"}:  # which the SDK would not send
            answer = {"jsonrpc": "2.0", "id": sent["id"], "result": {"structuredContent": {"b": 2}}}
            return await JSONResponse(answer)(scope, receive, send)
        if status:
            return await PlainTextResponse("The gateway says no.", status)(scope, receive, send)

        async def again():
            return unread.pop() if unread else await receive()

        return await self._app(scope, again, send)
