"""Time limits for users' code on an event loop that many episodes share."""

import asyncio
import faulthandler
import inspect
import signal
import threading
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import Any
from weakref import WeakSet

_left_behind: WeakSet[threading.Thread] = WeakSet()  # whose results nobody waits for any longer
_GRACE_S = 10  # after which a process whose blocked loop does not heed the signal ends itself


class Clock:
    """Time in which the event loop was free, so that one episode's blocking call costs no other its limit.

    Code that blocks the loop for longer than the limit gets a `TimeoutError`, unless it waits for the model.
    """

    def __init__(self, limit_s: float, waits_for_model: Callable[[asyncio.Task | None], bool]) -> None:
        self.limit_s, self._tick_s = limit_s, min(limit_s / 10, 0.25)
        self._waits_for_model, self._loop = waits_for_model, asyncio.get_event_loop()
        self._ticked, self._watched = time.monotonic(), 0
        signal.signal(signal.SIGURG, self._interrupt)
        threading.Thread(target=self._watch, daemon=True).start()

    async def limited[Result](self, work: Awaitable[Result], is_excused: Callable[[], bool] = bool) -> Result:
        """Raises `TimeoutError` after the limit. The time starts anew whenever the work `is_excused`."""
        task, used_s = asyncio.ensure_future(_with_plain_errors(work)), 0.0
        self._watched, self._ticked = self._watched + 1, time.monotonic()
        try:
            while not (await asyncio.wait([task], timeout=self._tick_s))[0]:
                self._ticked = time.monotonic()
                used_s = 0 if is_excused() else used_s + self._tick_s
                if used_s >= self.limit_s:
                    raise self._timeout()
            return task.result()
        finally:
            self._watched -= 1
            task.cancel()

    async def call(self, function: Callable[..., Any], /, *arguments: Any, **options: Any) -> Any:
        """Call a plain or async function within the limit."""
        return await self.limited(awaited(function, *arguments, **options))

    def _timeout(self) -> TimeoutError:
        return TimeoutError(f"no result within agent.timeout_s={self.limit_s:g}")

    def _interrupt(self, *_: object) -> None:
        if asyncio.current_task(self._loop):
            raise self._timeout()

    def _watch(self) -> None:
        running = None
        while True:
            # For code that holds the GIL. The pool then plays this process's episodes again, one by one.
            faulthandler.dump_traceback_later(self.limit_s + _GRACE_S, exit=True, file=2)
            time.sleep(self._tick_s)
            blocked_s = time.monotonic() - self._ticked
            before, running = running, asyncio.current_task(self._loop)
            if not self._watched or running is not before or self._waits_for_model(running):
                self._ticked = time.monotonic()
            elif blocked_s > self.limit_s + _GRACE_S:
                faulthandler.dump_traceback_later(0.01, exit=True, file=2)
                time.sleep(1)
            elif blocked_s > self.limit_s + self._tick_s:
                signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGURG)


async def _with_plain_errors[Result](work: Awaitable[Result]) -> Result:
    try:
        return await work
    except (SystemExit, KeyboardInterrupt) as error:  # out of a task, these would stop the loop
        raise RuntimeError(f"it raised {error!r}") from error


async def awaited(function: Callable[..., Any], /, *arguments: Any, **options: Any) -> Any:
    """The function's result. A plain one runs in a thread of its own, which is left behind if it hangs."""
    if inspect.iscoroutinefunction(function):
        return await function(*arguments, **options)
    future: Future = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(function(*arguments, **options))
        except StopIteration as error:  # which no future can hold
            future.set_exception(RuntimeError(repr(error)))
        except BaseException as error:
            with suppress(Exception):
                future.set_exception(error)

    (thread := threading.Thread(target=run, daemon=True)).start()
    try:
        result = await asyncio.wrap_future(future)
    except asyncio.CancelledError:
        _left_behind.add(thread)
        raise
    return await result if inspect.isawaitable(result) else result


def has_stuck_threads() -> bool:
    """Whether a plain function that ran out of time is still running. Only the process's end stops it."""
    return any(thread.is_alive() for thread in _left_behind)
