"""What a tool is to the built-in loop, and what it has of the episode that calls it."""

from collections.abc import Awaitable, Callable, Hashable, Iterable, Mapping
from contextlib import AbstractAsyncContextManager, AsyncExitStack
from dataclasses import dataclass, field
from typing import Any

from models.errors import UserError
from models.images import Image
from rlhf.agents.timeouts import Timeout
from rlhf.chat.messages import Messages, Output
from rlhf.data.columns import Row


@dataclass
class ToolContext:
    row: Row
    messages: Messages  # the conversation so far
    timeout: Timeout  # which each tool applies to its own work
    cleanup: AsyncExitStack  # is left when the episode ends
    images: Mapping[str, Image] = field(default_factory=dict)  # that stand in the messages as tags
    tool_rewards: list[float] = field(default_factory=list)  # reward functions get these
    _held: dict[Hashable, Any] = field(default_factory=dict)

    async def hold[Held](self, key: Hashable, make: Callable[[], AbstractAsyncContextManager[Held]]) -> Held:
        """What the episode holds under `key`, such as a session. The first call enters `make()` for it."""
        if key not in self._held:
            self._held[key] = await self.cleanup.enter_async_context(make())
        return self._held[key]


@dataclass(frozen=True)
class Tool:
    """The model reads what `call` returns, or its error, unless that is an outage or a UserError."""

    schema: dict[str, Any]  # OpenAI's
    call: Callable[[dict[str, Any], ToolContext], Awaitable[Output]]  # given the arguments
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
