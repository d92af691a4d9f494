"""Finding a column in a row, however its name was typed."""

from collections.abc import Iterable
from typing import Any

from models.errors import UserError

type Row = dict[str, Any]

ABSENT: Any = object()


def folded(name: str) -> str:
    return name.strip().casefold().replace(" ", "_")


def spelling(name: str, names: Iterable[str]) -> str | None:
    """The one of `names` that is `name` but for letter case and spaces."""
    wanted = folded(name)
    matches = [each for each in names if folded(each) == wanted]
    if name in matches:
        return name
    if len(matches) > 1:
        raise UserError(f"the columns {' and '.join(map(repr, matches))} could each be {name!r}; rename one")
    return matches[0] if matches else None


def find(row: Any, name: str, default: Any = ABSENT) -> Any:
    """A column's value. Dots reach into nested columns, as in `reward_model.ground_truth`."""
    if not isinstance(row, dict):
        return default
    key = name if name in row else spelling(name, row)
    if key is not None:
        return row[key]
    head, dot, rest = name.partition(".")
    return find(find(row, head), rest, default) if dot else default


def require(row: Row, name: str, key: str) -> Any:
    value = find(row, name)
    if value is ABSENT:
        raise UserError(f"there is no column {name!r} ({key}). The columns are: {listed(row)}")
    return value


def listed(names: Iterable[str]) -> str:
    return ", ".join(name[:60] for name in list(names)[:40]) or "none"
