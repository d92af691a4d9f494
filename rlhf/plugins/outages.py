"""Failures of something outside the run, such as a judge or a tool server, and waiting them out."""

import asyncio
import sys
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from email.utils import parsedate_to_datetime
from functools import cache
from random import Random
from typing import TypeVar

Reply = TypeVar("Reply")
FIRST_PAUSE_S, LONGEST_PAUSE_S = 0.25, 8.0


class Outage(Exception):
    """Something outside has failed. That is not the response's fault, so its sample is left out."""


class Unavailable(Outage):
    """An outage that may pass, so that the same request is worth sending again."""

    def __init__(self, text: str, retry_after: str = "", status: int | None = None) -> None:
        """`retry_after` is the HTTP header of that name, and `status` is HTTP's, if there was an answer."""
        super().__init__(text)
        self.retry_after, self.status = retry_after, status


def outage_in(error: BaseException) -> Outage | None:
    """The error if it is an outage, or the first outage in a group of errors, as a `TaskGroup` raises."""
    if isinstance(members := getattr(error, "exceptions", None), tuple):  # Python 3.10 has no class for it
        return next(filter(None, map(outage_in, members)), None)
    return error if isinstance(error, Outage) else None


def seconds_in(retry_after: str) -> float:
    """The pause that a `Retry-After` asks for, in seconds or as a date; 0 if it is neither."""
    with suppress(ValueError, OverflowError):
        if retry_after[:1].isdigit():
            return float(retry_after)
        return parsedate_to_datetime(retry_after).timestamp() - time.time()
    return 0.0


class Host:
    """A server, with the one pause that all of this process's requests to it share."""

    def __init__(self) -> None:
        self._paused_until = self._answered_at = 0.0
        self._next_pause_s = FIRST_PAUSE_S
        self._random = Random()  # the global one may be seeded by the user's code

    async def ask(self, request: Callable[[], Awaitable[Reply]], retry_s: float) -> Reply:
        """The reply to `request()`, which is made again whenever it raises `Unavailable`.

        That error is passed on once, after the first of them, the host has answered nothing for `retry_s`.
        """
        began, has_failed = time.monotonic(), False

        def deadline() -> float:
            return max(began, self._answered_at) + retry_s

        while True:
            while (left_s := min(self._paused_until, deadline()) - time.monotonic()) > 0:
                await asyncio.sleep(left_s + self._random.uniform(0, FIRST_PAUSE_S))
            try:
                reply = await request()
            except Unavailable as error:
                if not has_failed:  # a slow first attempt does not use up the time for the others
                    began, has_failed = time.monotonic(), True
                self._pause(error, retry_s)
                if time.monotonic() >= deadline():
                    raise
            else:
                self._answered_at, self._next_pause_s = time.monotonic(), FIRST_PAUSE_S
                return reply

    def _pause(self, error: Unavailable, longest_s: float) -> None:
        now, pause_s = time.monotonic(), seconds_in(error.retry_after)
        if now >= self._paused_until:  # requests that fail together double the pause only once
            pause_s = max(pause_s, self._next_pause_s)
            self._next_pause_s = min(2 * self._next_pause_s, LONGEST_PAUSE_S)
            print(f"Pausing for {min(pause_s, longest_s):.2f} s after {error}", file=sys.stderr)
        self._paused_until = max(self._paused_until, now + min(pause_s, longest_s))


@cache
def host(name: str) -> Host:
    """The same `Host` for the same name, such as a URL's `host:port`."""
    return Host()
