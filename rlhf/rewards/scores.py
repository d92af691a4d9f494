"""From the parts of a reward to one number for each response."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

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
    reward: Tensor  # (responses,) NaN where the sample is left out
    unshaped: Tensor  # (responses,) before the length penalty and the score for truncation
    texts: list[str]  # without special tokens
    parts: dict[str, Tensor]  # each (responses,), unweighted; NaN where absent
    failures: list[Failure | None]  # for each response; the text names its row and the part

    @property
    def failed(self) -> Tensor:
        return torch.tensor([each is not None for each in self.failures], dtype=torch.bool)

    @property
    def outages(self) -> Tensor:
        """Those of the failed for which something outside is to blame."""
        return torch.tensor([bool(each and each.outage) for each in self.failures], dtype=torch.bool)

    @property
    def first_error(self) -> str | None:
        return next((each.text for each in self.failures if each), None)

    def __getitem__(self, rows: slice) -> "Scores":
        parts = {name: values[rows] for name, values in self.parts.items()}
        return Scores(self.reward[rows], self.unshaped[rows], self.texts[rows], parts, self.failures[rows])


def combine(
    parts: Sequence[Part], samples: Sequence[Sample], truncated: Tensor, settings: RewardSettings, limit: int
) -> Scores:
    """The weighted sum of the parts, clipped and shaped. `limit` is the longest that a response may be."""
    sums = [_weighted_sum(parts, row, sample.prompt.where) for row, sample in enumerate(samples)]
    failures = [each if isinstance(each, Failure) else None for each in sums]
    total = torch.tensor([math.nan if isinstance(x, Failure) else x for x in sums], dtype=torch.float32)
    columns = _columns(parts, len(samples))

    unshaped = reward = total.clamp(*settings.clip) if settings.clip else total
    if settings.length_penalty:
        buffer = settings.length_buffer * limit
        lengths = torch.tensor([len(sample.ids) for sample in samples])
        tokens_into_buffer = (lengths - limit + buffer).clamp(0, buffer)
        columns["length_penalty"] = 0 - settings.length_penalty * tokens_into_buffer / buffer  # not -0.0
        reward = reward + columns["length_penalty"]
    if settings.truncated_score is not None:
        reward = reward.masked_fill(truncated.bool(), settings.truncated_score)
    if settings.on_failure is not None:
        # An episode that has failed before its first token has done nothing to be blamed for.
        blamed = torch.tensor(
            [bool(x and not x.outage and sample.ids) for x, sample in zip(failures, samples, strict=True)],
            dtype=torch.bool,
        )
        sources = [sample.prompt.source for sample in samples]
        reward, unshaped = (_punished(x, blamed, sources, settings.on_failure) for x in (reward, unshaped))
    return Scores(reward, unshaped, [sample.text for sample in samples], columns, failures)


def _weighted_sum(parts: Sequence[Part], row: int, where: str) -> float | Failure:
    """A response's sum, or why it has none. An outage does not excuse a failure of the user's code."""
    total, failures = None, []
    for part in parts:
        if isinstance(result := part.results[row], Failure):
            failures.append(replace(result, text=f"{where}: {part.name}: {result.text}"))
        elif (score := result[0]) is not None:
            total = (total or 0.0) + part.weight * score
            if not (_fits_float32(score) and _fits_float32(total)):
                failures.append(Failure(f"{where}: {part.name}: the score is {score}"))
    if failures:
        return min(failures, key=lambda failure: failure.outage)
    if total is None:
        return Failure(f"{where}: no part of the reward applies: every function returned None")
    return total


def _punished(
    reward: Tensor, blamed: Tensor, sources: Sequence[str | None], on_failure: Literal["lowest"] | float
) -> Tensor:
    """The rewards, with `on_failure` for each blamed sample that has none.

    `lowest` is that of the sample's source or, if none of that source's samples was scored, that of all.
    """
    scored = ~reward.isnan()
    wanting = blamed & ~scored
    if on_failure != "lowest":
        return reward.masked_fill(wanting, on_failure)
    punished = reward.clone()
    for source in {sources[row] for row in wanting.nonzero()[:, 0].tolist()} if scored.any() else ():
        own = torch.tensor([each == source for each in sources])
        punished[own & wanting] = reward[own & scored if (own & scored).any() else scored].min()
    return punished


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
