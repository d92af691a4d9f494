"""Values in JSON's types, of bounded size and depth."""

import json
from collections.abc import Callable, Mapping
from datetime import date, time
from decimal import Decimal
from enum import Enum
from itertools import chain
from typing import Any

MAX_CHARACTERS = 4_000_000  # of a value as JSON, and of a text for the tokenizer
MAX_DEPTH = 100
_TOO_DEEP = f"it is nested more than {MAX_DEPTH} levels deep"


def from_json(value: Any) -> Any:
    """What a text holds if it is JSON, which is how a table's cell holds a nested value. Else the value."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        return value


def nested_deeper(value: Any, levels: int) -> bool:
    """Whether lists and mappings lie within each other more than so many levels deep."""
    level: list[Any] = [[value]]
    for _ in range(levels + 1):
        inner = chain.from_iterable(each.values() if isinstance(each, dict) else each for each in level)
        if not (level := [each for each in inner if isinstance(each, dict | list)]):
            return False
    return True


def plain_json(value: Any, name: str) -> Any:
    """A copy that holds only JSON's types, and so can be sent to the controller and stored.

    Half characters are replaced. The error for anything else begins with `name`.
    """
    if nested_deeper(copy := json.loads(json_text(value, name).encode(errors="replace")), MAX_DEPTH):
        raise ValueError(f"{name}: {_TOO_DEEP}")
    return copy


def json_text(value: Any, name: str) -> str:
    """The value as JSON. The error for one that is too long, or that JSON cannot hold, begins with `name`."""
    try:
        text = json.dumps(value, ensure_ascii=False, default=_in_json_types)
    except RecursionError:
        raise ValueError(f"{name}: {_TOO_DEEP}") from None
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name}: {error}") from None
    if len(text) > MAX_CHARACTERS:
        raise ValueError(f"{name}: it has more than {MAX_CHARACTERS:,} characters")
    return text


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


def _in_json_types(value: Any) -> Any:
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, Enum):
        return value.value
    if isinstance(value, date | time | Decimal):  # as a Parquet file's messages may hold
        return str(value)
    for method in "model_dump", "tolist":  # pydantic's models; arrays, tensors and their scalars
        if hasattr(value, method):
            return getattr(value, method)()
    raise TypeError(f"JSON cannot hold a {type(value).__name__}")
