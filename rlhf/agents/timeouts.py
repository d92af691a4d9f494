"""`agent.timeout_s`: time limits for users' code on an event loop that many episodes share."""

import asyncio
import faulthandler
import inspect
import threading
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from rlhf.plugins.runner import retire

GRACE_S = 10  # beyond the limit, for code that blocks the event loop
_TICK_S = 0.25
_threads = ThreadPoolExecutor(1 << 20)  # so that no call waits for another's thread


@dataclass
class Timeout:
    """The limit for each of an episode's calls. Time in which other code blocks the loop does not count."""

    seconds: float
    has_expired: bool = False  # on some call, which may therefore still be running

    async def wait_for(self, work: Awaitable[Any], restarts: Callable[[], bool] = bool) -> Any:
        """The work's result, or a `TimeoutError`. The time starts anew whenever `restarts()` is true."""
        task = asyncio.ensure_future(_with_plain_errors(work))
        tick_s, used_s = min(self.seconds / 10, _TICK_S), 0.0
        try:
            while not (await asyncio.wait([task], timeout=tick_s))[0]:
                used_s = 0 if restarts() else used_s + tick_s
                if used_s >= self.seconds:
                    raise TimeoutError(f"no result within agent.timeout_s={self.seconds:g}")
            return task.result()
        except TimeoutError:
            self.has_expired = True
            raise
        finally:
            task.cancel()

    async def call(self, function: Callable[..., Any], /, *arguments: Any, **options: Any) -> Any:
        """Call a plain or async function within the limit."""
        return await self.wait_for(awaited(function, *arguments, **options))


def exit_when_blocked(limit_s: float, is_excused: Callable[[asyncio.Task], bool]) -> None:
    """End this process, with a traceback, once one task has held the event loop for longer than the limit.

    No timeout on the loop can stop such code. `faulthandler` also works while that code holds the GIL.
    """
    loop, has_turned = asyncio.get_event_loop(), threading.Event()

    def watch() -> None:
        task = None
        while True:
            before, task = task, asyncio.current_task(loop)
            if task is None or task is not before or has_turned.is_set() or is_excused(task):
                faulthandler.dump_traceback_later(limit_s + GRACE_S, exit=True, file=2)
                has_turned.clear()
            if task:
                loop.call_soon_threadsafe(has_turned.set)
            time.sleep(_TICK_S)

    threading.Thread(target=watch, daemon=True).start()


async def _with_plain_errors(work: Awaitable[Any]) -> Any:
    try:
        return await work
    except (SystemExit, KeyboardInterrupt) as error:  # out of a task, these would stop the loop
        raise RuntimeError(f"it raised {error!r}") from error


async def awaited(function: Callable[..., Any], /, *arguments: Any, **options: Any) -> Any:
    """The function's result. A plain one runs in a thread."""
    if inspect.iscoroutinefunction(function):
        return await function(*arguments, **options)

    def run() -> Any:
        try:
            return function(*arguments, **options)
        except StopIteration as error:  # which no future can hold
            raise RuntimeError(repr(error)) from error

    try:
        result = await asyncio.wrap_future(_threads.submit(run))
    except asyncio.CancelledError:
        retire()  # only the end of the process stops the thread
        raise
    return await result if inspect.isawaitable(result) else result
