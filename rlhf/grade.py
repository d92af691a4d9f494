"""What a reward function, an agent or an environment makes of one episode, read from what it returns."""

from numbers import Number
from typing import Any, NamedTuple


class Grade(NamedTuple):
    score: float | None = None  # None if this part of the reward does not apply to the episode
    extras: dict[str, float] = {}  # further numbers, which are only logged
    # Parts of the score that are earned at each sampled token, and at each turn's end.
    token_rewards: list[float] | None = None
    turn_rewards: list[float] | None = None


class BadReturn(Exception):
    """The user's code has returned something that is no grade."""


def grade_of(value: Any) -> Grade:
    """The grade in a number, or in a dict with `score`, whose other numbers become the extras.

    The lists `token_rewards` and `turn_rewards` in such a dict add to its score, which may then be absent.
    """
    if not isinstance(value, dict):
        return Grade(score_of(value))
    lists = {name: _rewards(name, value[name]) for name in ("token_rewards", "turn_rewards") if name in value}
    if "score" not in value and not lists:
        raise BadReturn(f"the dict needs the key 'score', and has: {list(value)!r:.200}")
    score = score_of(value.get("score", 0)) + sum(map(sum, lists.values()))
    return Grade(score, numbers_in({x: value[x] for x in value if x != "score" and x not in lists}), **lists)


def _rewards(name: str, value: Any) -> list[float]:
    if not isinstance(value := plain(value), list | tuple):
        raise BadReturn(f"{name} must be a list of numbers, not {value!r:.200}")
    return list(map(score_of, value))


def score_of(value: Any) -> float:
    if (number := _number(value)) is None:
        raise BadReturn(f"a score must be a number, not {value!r:.200}")
    return number


def numbers_in(values: dict[Any, Any]) -> dict[str, float]:
    named = {str(name).encode(errors="replace").decode(): _number(value) for name, value in values.items()}
    return {name: number for name, number in named.items() if number is not None}


def plain(value: Any) -> Any:
    """Tensors, arrays and their scalars as lists and numbers."""
    return value.tolist() if hasattr(value, "tolist") else value


def _number(value: Any) -> float | None:
    value = plain(value)
    if isinstance(value, list) and len(value) == 1:
        value = plain(value[0])
    return float(value) if isinstance(value, Number) else None  # type: ignore[arg-type]
