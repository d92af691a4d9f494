"""Tools as TRL takes them."""

import asyncio
import functools
import os
import sys
import threading
import time

_notes, _released = [], threading.Event()


def add(a: int, b: int):
    """Adds.

    Args:
        a: One number.
        b: The other.
    """
    return a + b


async def note(text: str, seconds: float):
    """Notes a text after a while, and returns all notes.

    Args:
        text: The text.
        seconds: The while.
    """
    await asyncio.sleep(seconds)
    _notes.append(text)
    return "".join(_notes)


def wait_for_the_other():
    """Blocks until another episode has got to its second call."""
    return _released.wait(60)


def release():
    """Ends that wait."""
    _released.set()


def process():
    """Its process's id."""
    return os.getpid()


def leak():
    """Quotes a credential."""
    raise PermissionError(f"bad key {os.environ['SEARCH_API_KEY']}")


def leave():
    """Exits."""
    sys.exit(3)


def hang():
    """Never returns."""
    time.sleep(3600)


@functools.cache
def repeat(text: str, times: int):
    """Repeats.

    Args:
        text: What.
        times: How often.
    """
    return text * times
