"""An image on its way to a reward function, which gets it as a Pillow image."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from models.pixels import decoded


@dataclass(frozen=True)
class Picture:
    """It travels as its file's bytes, and is decoded in the function's process."""

    content: bytes

    def __reduce__(self) -> tuple[Any, ...]:
        return _opened, (self.content,)


def _opened(content: bytes) -> Any:
    """Pickle finds this where `models` is a package of the user's."""
    return decoded(content)
