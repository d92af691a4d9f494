"""From the parts of a reward to one number for each response."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from rlhf.config.reward import RewardSettings
from rlhf.plugins.runner import Failure
from rlhf.rewards.contracts import Grade, Sample

_FLOAT32_MAX = torch.finfo(torch.float32).max


@dataclass(frozen=True)
class Part:
    """What one function, or the reward model, made of every response."""

    name: str
    weight: float
    results: Sequence[Grade | Failure]


@dataclass(frozen=True)
class Scores:
    reward: Tensor  # (responses,) NaN where unscored
    unshaped: Tensor  # (responses,) before the length penalty and the score for truncation
    texts: list[str]  # without special tokens
    parts: dict[str, Tensor]  # each (responses,), unweighted; NaN where absent
    failed: Tensor  # (responses,) bool
    first_error: str | None


def combine(
    parts: Sequence[Part], samples: Sequence[Sample], truncated: Tensor, settings: RewardSettings, limit: int
) -> Scores:
    """The weighted sum of the parts, clipped and shaped. `limit` is the longest that a response may be."""
    totals, errors = _weighted_sums(parts, len(samples))
    total = torch.tensor(totals, dtype=torch.float32)
    failed, columns = total.isnan(), _columns(parts, len(samples))

    unshaped = reward = total.clamp(*settings.clip) if settings.clip else total
    if settings.length_penalty:
        buffer = settings.length_buffer * limit
        lengths = torch.tensor([len(sample.ids) for sample in samples])
        tokens_into_buffer = (lengths - limit + buffer).clamp(0, buffer)
        columns["length_penalty"] = 0 - settings.length_penalty * tokens_into_buffer / buffer  # not -0.0
        reward = reward + columns["length_penalty"]
    if settings.on_failure is not None:
        unshaped = unshaped.masked_fill(failed, settings.on_failure)
        reward = reward.masked_fill(failed, settings.on_failure)
    if settings.truncated_score is not None:
        reward = reward.masked_fill(truncated.bool(), settings.truncated_score)

    first_error = next((f"{samples[row].prompt.where}: {text}" for row, text in errors.items()), None)
    return Scores(reward, unshaped, [sample.text for sample in samples], columns, failed, first_error)


def _weighted_sums(parts: Sequence[Part], count: int) -> tuple[list[float], dict[int, str]]:
    """Each response's sum, and by row why some have none: a part failed, or none applies. Those are NaN."""
    totals: dict[int, float] = defaultdict(float)
    errors: dict[int, str] = {}
    for part in parts:
        for row, result in enumerate(part.results):
            if isinstance(result, Failure):
                errors.setdefault(row, f"{part.name}: {result.text}")
            elif (score := result[0]) is not None:
                totals[row] += part.weight * score
                if not (_fits_float32(score) and _fits_float32(totals[row])):
                    errors.setdefault(row, f"{part.name}: the score is {score}")
    for row in range(count):
        if row not in totals:
            errors.setdefault(row, "no part of the reward applies: every function returned None")
    return [math.nan if row in errors else totals[row] for row in range(count)], errors


def _columns(parts: Sequence[Part], count: int) -> dict[str, Tensor]:
    """Each part's scores and its further numbers, by name. They are NaN where a response has none."""
    columns: dict[str, list[float]] = defaultdict(lambda: [math.nan] * count)
    for part in parts:
        scores = columns[part.name]
        for row, result in enumerate(part.results):
            if isinstance(result, Failure):
                continue
            score, extras = result
            if score is not None and _fits_float32(score):
                scores[row] = score
            for name, value in extras.items():
                columns[f"{part.name}/{name}"][row] = value if _fits_float32(value) else math.nan
    return {name: torch.tensor(values, dtype=torch.float32) for name, values in columns.items()}


def _fits_float32(number: float) -> bool:
    return abs(number) <= _FLOAT32_MAX  # false for NaN too
