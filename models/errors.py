"""The error that every layer raises for bad input."""


class UserError(Exception):
    """A mistake that the user can mend. The message names the key, file or row, and the cure."""
