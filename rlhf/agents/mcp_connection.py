"""One connection to an MCP server for all of a process's episodes. A lost one is made again."""

from __future__ import annotations

import asyncio
from typing import TYPE_CHECKING, Any

from models.errors import UserError

if TYPE_CHECKING:  # it is slow to import
    import mcp

MCP_START_S = 120


class McpConnection:
    def __init__(self, target: str | mcp.StdioServerParameters) -> None:
        self._target = target
        self._current: tuple[asyncio.Future[mcp.Client], asyncio.Task] | None = None

    async def list_tools(self) -> list[Any]:
        client, _ = await self._connected()
        try:
            async with asyncio.timeout(MCP_START_S):
                pages = [await client.list_tools()]
                while pages[-1].next_cursor:
                    pages.append(await client.list_tools(cursor=pages[-1].next_cursor))
        except Exception as error:
            raise UserError(f"cannot list the MCP server's tools: {error!r}") from None
        return [tool for page in pages for tool in page.tools]

    async def call_tool(self, name: str, arguments: dict[str, Any]) -> Any:
        from mcp.shared.exceptions import ConnectionClosedError

        client, holder = await self._connected()
        try:
            return await client.call_tool(name, arguments)
        except ConnectionClosedError:
            holder.cancel()
            raise UserError(f"the MCP server's connection closed during a call of {name}") from None

    async def _connected(self) -> tuple[mcp.Client, asyncio.Task]:
        """The client, and the task that holds its connection open."""
        if not self._current or self._current[1].done() or self._current[1].cancelling():
            client: asyncio.Future[mcp.Client] = asyncio.Future()
            self._current = client, asyncio.create_task(self._hold(client))
        client, holder = self._current
        either: list[asyncio.Future[Any]] = [client, holder]
        await asyncio.wait(either, timeout=MCP_START_S, return_when=asyncio.FIRST_COMPLETED)
        if client.done():
            return client.result(), holder
        error = holder.exception() if holder.done() else f"no answer within {MCP_START_S} s"
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        raise UserError(f"cannot connect to the MCP server: {error}")

    async def _hold(self, client: asyncio.Future[mcp.Client]) -> None:
        """The SDK wants a connection left by the task that has entered it."""
        import mcp

        async with mcp.Client(self._target) as connected:
            client.set_result(connected)
            await asyncio.Event().wait()
