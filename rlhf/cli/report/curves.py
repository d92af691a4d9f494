"""A run's metrics as curves of bounded size."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import batched
from math import ceil
from statistics import fmean
from typing import Any

MAX_POINTS = 600
MAX_BARS = 100

type Rows = Sequence[Mapping[str, Any]]


def curves(rows: Rows) -> dict[str, dict[str, list[float]]]:
    points = defaultdict(list)
    for row in rows:
        for name, value in row.items():
            if name != "step" and isinstance(value, int | float):
                points[name].append((row["step"], value))
    kept = {name: _thinned(each) for name, each in sorted(points.items())}
    return {name: {"x": [x for x, _ in each], "y": [y for _, y in each]} for name, each in kept.items()}


def _thinned(points: list[tuple[int, float]]) -> list[tuple[int, float]]:
    """Both ends, and the lowest and the highest point of each stretch, so that no spike is lost."""
    if len(points) <= MAX_POINTS:
        return points
    stretches = batched(points, ceil(len(points) / (MAX_POINTS // 2 - 1)))
    extremes = {pick(each, key=lambda point: point[1]) for each in stretches for pick in (min, max)}
    return sorted({points[0], *extremes, points[-1]})


def phases(rows: Rows) -> dict[str, Any]:
    """The mean seconds of each phase in each stretch of steps, and the step at which each stretch ends."""
    timed = [row for row in rows if row.get("time/step")]
    stretches = list(batched(map(_seconds, timed), size := ceil(len(timed) / MAX_BARS) or 1))
    names = {name for stretch in stretches for step in stretch for name in step}
    seconds = {name: [fmean(step.get(name, 0) for step in each) for each in stretches] for name in names}
    return {
        "x": [stretch[-1]["step"] for stretch in batched(timed, size)],
        "seconds": sorted(seconds.items(), key=lambda item: -sum(item[1])),
    }


def _seconds(row: Mapping[str, Any]) -> dict[str, float]:
    seconds = {name.removeprefix("time/"): value for name, value in row.items() if name.startswith("time/")}
    whole = seconds.pop("step") + seconds.get("validate", 0)  # time/step ends before validation
    return seconds | {"other": max(0, whole - sum(seconds.values()))}
