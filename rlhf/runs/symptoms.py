"""Signs in the metrics that a run is going wrong, put into words."""

from collections.abc import Callable, Container, Iterable, Mapping
from statistics import median
from typing import Any

WINDOW = 3  # steps; a single one is too noisy to warn of
QUIET_STEPS = 50  # a symptom that was absent for this long is announced again


def _equal_rewards(first: list[float], last: list[float]) -> str | None:
    if min(last) < 1:
        return None
    return (
        f"for {WINDOW} steps every group has had equal rewards, so nothing tells a better response from a "
        "worse one. Read samples/, and try the reward with rlhf score. If it is right, the prompts are all "
        "too hard or too easy, or the responses too alike: raise batch.samples_per_prompt or "
        "rollout.temperature."
    )


def _truncated(first: list[float], last: list[float]) -> str | None:
    if min(last) <= 0.5:
        return None
    return (
        f"most responses are truncated ({median(last):.0%}), so the reward sees unfinished text. If they "
        "should end by themselves, raise rollout.max_response_tokens, and check with rlhf check that the "
        "prompt has the model's chat template."
    )


def _gap(first: list[float], last: list[float]) -> str | None:
    # Below 0.001 a gap is rounding, however it has grown.
    growing = min(last) > max(3 * median(first), 1e-3)
    if not growing and min(last) <= 0.1:
        return None
    trend = f"is growing, from {median(first):.2g} to" if growing else "is large, at"
    return (
        f"the sampler's gap {trend} {median(last):.2g}: the engine samples from another distribution than "
        "the trainer computes, which often precedes a collapse. Take out any rollout.engine setting that "
        "lowers precision, lower actor.lr, or try model.dtype=float32."
    )


def _collapsed(first: list[float], last: list[float]) -> str | None:
    if max(last) >= median(first) / 10:
        return None
    return (
        f"entropy has collapsed, from {median(first):.2g} to {median(last):.2g}: the policy hardly explores "
        "any more. Unless the task is solved, go back to an earlier checkpoint with a lower actor.lr, or a "
        "higher algorithm.kl_coef, algorithm.entropy_coef or algorithm.clip_high."
    )


# A name in `run.silence` -> its metric, and what to say of that in the run's first and latest steps
_RULES: dict[str, tuple[str, Callable[[list[float], list[float]], str | None]]] = {
    "equal_rewards": ("reward/equal_groups", _equal_rewards),
    "truncated": ("response/truncated", _truncated),
    "sampler_gap": ("rollout/logprob_gap", _gap),
    "entropy": ("actor/entropy", _collapsed),
}


class Symptoms:
    def __init__(self, history: Iterable[Mapping[str, Any]] = (), silence: Container[str] = ()) -> None:
        """`history` has the steps before a resume. What they showed is announced again if it lasts."""
        self._rules = dict(rule for name, rule in _RULES.items() if name not in silence)
        self._values: dict[str, list[float]] = {metric: [] for metric in self._rules}
        self._last_seen: dict[str, int] = {}
        for row in history:
            self.after(row)
        self._last_seen.clear()

    def after(self, row: Mapping[str, Any]) -> list[str]:
        """The warnings that begin with this step."""
        warnings = []
        for metric, values in self._values.items():
            # The gap of stale samples is mostly the policy's own progress.
            if row.get(metric) is None or (metric == "rollout/logprob_gap" and "rollout/carried" in row):
                continue
            values.append(row[metric])
            if len(values) >= WINDOW and (text := self._rules[metric](values[:WINDOW], values[-WINDOW:])):
                if metric not in self._last_seen or row["step"] - self._last_seen[metric] > QUIET_STEPS:
                    warnings.append(text)
                self._last_seen[metric] = row["step"]
        return warnings
