"""A script's function, rows or callback, in the place of a setting that would name a file."""

import pickle
from functools import cached_property
from typing import Any

PREFIX = "python:"


class PythonObject:
    """A run folder records it as `python:NAME`."""

    _pickled: bytes

    def __init__(self, value: Any, name: str | None = None) -> None:
        own = getattr(value, "func", value)  # of a partial
        self.value, self.name = value, name or str(getattr(own, "__name__", type(own).__name__)).strip("<>")

    def __str__(self) -> str:
        return PREFIX + self.name

    def __getstate__(self) -> dict[str, Any]:
        """What a script or a notebook defines travels by value."""
        import cloudpickle

        return {"name": self.name, "_pickled": cloudpickle.dumps(self.value)}

    @cached_property
    def value(self) -> Any:
        """In another process it is unpickled only now, when that has the script's import path."""
        return pickle.loads(self._pickled)
