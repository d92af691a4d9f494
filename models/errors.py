"""The errors that a user sees as a message, without a traceback."""

from collections.abc import Iterator
from contextlib import contextmanager


class UserError(Exception):
    """A mistake that the user can mend. The message names the key, file or row, and the cure."""


class RunError(Exception):
    """A run has failed, and the message says why."""


class RunStopped(RunError):
    """The run cannot usefully go on, but its state after the last whole step is sound and gets saved."""


@contextmanager
def naming(place: str) -> Iterator[None]:
    """Put the key, file or row that the block works on before the message of any `UserError` in it."""
    try:
        yield
    except UserError as error:
        raise UserError(f"{place}: {error}") from None
