"""`agent.fn`: the user's own loop, and its time limit. Under `agent.python` this runs in that interpreter."""

import asyncio
import inspect
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from contextvars import ContextVar
from typing import Any
from weakref import WeakKeyDictionary

from models.errors import UserError, naming
from rlhf.agents.timeouts import Timeout, awaited
from rlhf.grade import Grade, grade_of
from rlhf.plugins.loading import load

Activity = tuple[bool, int]  # whether an episode has a model call under way, and how many it has ended
_chat: ContextVar[Any] = ContextVar("chat", default=None)


class AgentFunction:
    """`activity_of` tells what an episode's `chat` is doing."""

    def __init__(self, entry: str, timeout_s: float, activity_of: Callable[[Any], Activity]) -> None:
        place, _, name = entry.partition(":")
        with naming(f"agent.fn: {entry}"):
            self._function = load(place, [name or "play"])[0]
        try:
            inspect.signature(self._function).bind("row", "chat")
        except (TypeError, ValueError):
            raise UserError(f"agent.fn: {entry} must be `async def play(row, chat)`") from None
        self._timeout_s, self._activity_of, self._loop = timeout_s, activity_of, asyncio.get_event_loop()
        self._chats: WeakKeyDictionary[asyncio.Task, Any] = WeakKeyDictionary()
        self._loop.set_task_factory(self._new_task)

    async def play(self, row: dict[str, Any], chat: Any) -> Grade | None:
        """The agent's own grade, if it gives one."""
        seen = 0

        def is_with_the_model() -> bool:
            nonlocal seen
            before, (is_waiting, seen) = seen, self._activity_of(chat)
            return is_waiting or seen > before

        _chat.set(chat)
        work = awaited(self._function, row, chat)
        value = await Timeout(self._timeout_s).wait_for(work, restarts=is_with_the_model)
        return None if value is None else grade_of(value)

    def running_chat(self) -> Any:
        """That of the episode whose code is on the event loop at this moment, or None."""
        return (task := asyncio.current_task(self._loop)) and self._chats.get(task)

    def next_turn(self) -> Future:
        """A future that is done once the event loop has been free."""
        return asyncio.run_coroutine_threadsafe(asyncio.sleep(0), self._loop)

    def waits_for_model(self, task: asyncio.Task) -> bool:
        """Whether the task's episode has a model call under way, as with a blocking client."""
        return (chat := self._chats.get(task)) is not None and self._activity_of(chat)[0]

    def _new_task(
        self, loop: asyncio.AbstractEventLoop, coroutine: Coroutine, **options: Any
    ) -> asyncio.Task:
        """Before Python 3.12, no other thread can read a task's context."""
        task = asyncio.Task(coroutine, loop=loop, **options)
        self._chats[task] = _chat.get()
        return task
