"""Lists and mappings that a model or an agent has filled."""

from collections.abc import Callable, Mapping
from typing import Any

MAX_DEPTH = 100


def each_text(value: Any, change: Callable[[str], str], depth: int = MAX_DEPTH) -> Any:
    """A copy as plain JSON, with `change` applied to every text and key.

    What JSON lacks becomes its `str`, and a list or a mapping below `MAX_DEPTH` levels becomes `[...]`.
    """
    if value is None or type(value) in (bool, int, float):
        return value
    if not isinstance(value, Mapping | list | tuple):
        return change(str(value))
    if not depth:
        return "[...]"
    if isinstance(value, Mapping):
        return {change(str(name)): each_text(each, change, depth - 1) for name, each in value.items()}
    return [each_text(each, change, depth - 1) for each in value]
