"""A script's own objects, standing in the settings where a name of a file or a function would."""

import pickle
from functools import cached_property
from typing import Any, Self

PREFIX = "python:"
FOR_SCRIPT = "for a script"  # the context of a validation after which such objects may still come


class Given(str):
    """As text it is the object's name, which is what run folders record."""

    _pickled: bytes

    @classmethod
    def of(cls, value: Any, name: str | None = None) -> Self:
        own = getattr(value, "func", value)  # of a partial
        given = cls(PREFIX + (name or getattr(own, "__name__", type(own).__name__).strip("<>")))
        given.value = value
        return given

    @cached_property
    def value(self) -> Any:
        """In another process it is unpickled only now, when that has the script's import path."""
        return pickle.loads(self._pickled)

    @property
    def name(self) -> str:
        return self.partition(":")[2]

    def __reduce__(self) -> tuple[Any, ...]:
        """What a script or a notebook defines travels by value."""
        import cloudpickle

        return _unpickled, (cloudpickle.dumps(self.value), self.name)


def _unpickled(content: bytes, name: str) -> Given:
    given = Given(PREFIX + name)
    given._pickled = content
    return given
