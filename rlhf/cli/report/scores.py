"""The table of each run's best score."""

from collections.abc import Mapping, Sequence
from typing import Any

from rlhf.cli.report.curves import Rows, finite
from rlhf.runs.best import Criterion

HEADS = ("run", "metric", "best", "at step", "last", "steps")
# A run is judged by its `run.best_metric`, or by the first of these that it has.
_METRICS = (
    *("val/reward", "val/accuracy", "val/loss", "val/teacher_kl"),
    *("reward/mean", "rm/accuracy", "dpo/accuracy", "sft/loss", "actor/teacher_kl"),
)


def best_scores(runs: Sequence[tuple[str, Mapping[str, Any], Rows]]) -> list[list[str]]:
    """A row under `HEADS` for each run's name, settings and metrics. The best of each metric comes first."""
    ranked, unscored = [], []
    for name, settings, rows in runs:
        steps = str(rows[-1]["step"] if rows else 0)
        chosen = settings.get("run.best_metric")
        for metric in (str(chosen), *_METRICS) if chosen else _METRICS:
            if values := {row["step"]: row[metric] for row in rows if finite(row.get(metric)) is not None}:
                is_kept_by = metric == chosen if chosen else metric.startswith("val/")
                sign = Criterion.of(metric, settings.get("run.best_mode") if is_kept_by else None).sign
                loss, step = min((-sign * value, step) for step, value in values.items())
                cells = [name, metric, f"{values[step]:.4g}", str(step), f"{values[max(values)]:.4g}", steps]
                ranked.append((metric, loss, cells))
                break
        else:
            unscored.append([name, "", "", "", "", steps])
    return [cells for *_, cells in sorted(ranked)] + unscored
