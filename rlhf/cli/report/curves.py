"""A run's metrics as curves, and its time by phase."""

from collections.abc import Mapping, Sequence
from itertools import batched
from math import ceil, isfinite
from statistics import fmean
from typing import Any

MAX_BARS = 100

type Rows = Sequence[Mapping[str, Any]]


def curves(rows: Rows) -> list[dict[str, Any]]:
    """Two tables, of the training steps and of the validations: their `steps`, and each metric's `values`.

    A value is None where its step has none, or none that is finite.
    """
    tables = []
    for is_validation in False, True:
        names = {name for row in rows for name in row if _is_of_validation(name) == is_validation} - {"step"}
        own = [row for row in rows if not names.isdisjoint(row)]
        values = {name: [finite(row.get(name)) for row in own] for name in sorted(names)}
        tables.append({"steps": [row["step"] for row in own], "values": values})
    return tables


def _is_of_validation(metric: str) -> bool:
    return metric.startswith("val/") or metric == "time/validate"


def finite(value: Any) -> float | None:
    return value if isinstance(value, int | float) and isfinite(value) else None


def phases(rows: Rows) -> dict[str, Any]:
    """The mean seconds of each phase in each stretch of steps, and the step at which each stretch ends."""
    timed = [row for row in rows if row.get("time/step")]
    stretches = list(batched(map(_seconds, timed), size := ceil(len(timed) / MAX_BARS) or 1))
    names = {name for stretch in stretches for step in stretch for name in step}
    seconds = {name: [fmean(step.get(name, 0) for step in each) for each in stretches] for name in names}
    return {
        "x": [stretch[-1]["step"] for stretch in batched(timed, size)],
        "steps_per_bar": size,
        "seconds": sorted(seconds.items(), key=lambda item: -sum(item[1])),
    }


def _seconds(row: Mapping[str, Any]) -> dict[str, float]:
    times = (name for name in row if name.startswith("time/"))
    seconds = {name.removeprefix("time/"): finite(row[name]) or 0 for name in times}
    whole = seconds.pop("step") + seconds.get("validate", 0)  # time/step ends before validation
    return seconds | {"other": max(0, whole - sum(seconds.values()))}
