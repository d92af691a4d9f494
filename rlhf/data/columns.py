"""Finding a column in a row, however its name was typed."""

from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import Any

from models.errors import UserError
from rlhf.chat.plain import from_json

type Row = dict[str, Any]
type Rows = Iterator[tuple[str, Row]]  # each after its place, such as `line 7`

ABSENT: Any = object()


class ArrowRow(dict[str, Any]):
    """A row in which every nested mapping has the keys of all the others, with `None` where it had none."""


@lru_cache(maxsize=1024)
def folded(name: str) -> str:
    return name.strip().casefold().replace(" ", "_")


@lru_cache(maxsize=1024)  # every row is asked for the same few columns, most of which it lacks
def spelling(name: str, names: tuple[str, ...]) -> str | None:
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
    key = name if name in row else spelling(name, tuple(row))
    if key is not None:
        return row[key]
    head, dot, rest = name.partition(".")
    return find(from_json(find(row, head)), rest, default) if dot else default


def is_blank(value: Any) -> bool:
    """A table has an empty cell where other formats have a null."""
    return value is None or (isinstance(value, str) and not value.strip())


def require(row: Row, name: str, key: str) -> Any:
    value = find(row, name)
    if value is ABSENT:
        raise UserError(f"there is no column {name!r} ({key}). The columns are: {listed(row)}")
    return value


def without_repeats(pairs: list[tuple[str, Any]]) -> Row:
    row = dict(pairs)
    if len(row) < len(pairs):
        last = {name: index for index, (name, _) in enumerate(pairs)}
        repeated = next(name for index, (name, _) in enumerate(pairs) if last[name] != index)
        raise ValueError(f"the name {repeated!r} appears twice; remove one")
    return row


def listed(things: Iterable[object]) -> str:
    names = list(map(str, things))
    more = f" and {len(names) - 40:,} more" if len(names) > 40 else ""
    return ", ".join(name[:60] for name in names[:40]) + more or "none"
