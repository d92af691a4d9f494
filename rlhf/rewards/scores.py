"""From the parts of a reward to each episode's score."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from rlhf.config.reward import RewardSettings
from rlhf.episode import Episode, Score
from rlhf.grade import Grade
from rlhf.plugins.runner import Failure

_FLOAT32_MAX = torch.finfo(torch.float32).max


class Part(NamedTuple):
    """What one function, the agent or the reward model has made of the episodes to which it applies."""

    name: str
    weight: float
    results: Mapping[Episode, Grade | Failure]


def set_scores(
    episodes: Sequence[Episode], parts: Sequence[Part], settings: RewardSettings, limit: int
) -> None:
    """Give each episode the weighted sum of the parts, clipped, and shaped for a `limit` of tokens."""
    sums = [_weighted_sum(parts, episode) for episode in episodes]
    failures = [each if isinstance(each, Failure) else None for each in sums]
    total = torch.tensor([math.nan if isinstance(x, Failure) else x for x in sums], dtype=torch.float32)
    lengths = torch.tensor([len(episode.response_ids) for episode in episodes])
    logged = [_logged(parts, episode) for episode in episodes]

    unshaped = reward = total.clamp(*settings.clip) if settings.clip else total
    if settings.length_penalty:
        buffer = settings.length_buffer * limit
        tokens_into_buffer = (lengths - limit + buffer).clamp(0, buffer)
        penalty = 0 - settings.length_penalty * tokens_into_buffer / buffer  # not -0.0
        logged = [own | {"length_penalty": each} for own, each in zip(logged, penalty.tolist(), strict=True)]
        reward = reward + penalty
    if settings.truncated_score is not None:
        truncated = torch.tensor([episode.truncated for episode in episodes], dtype=torch.bool)
        reward = reward.masked_fill(truncated, settings.truncated_score)
    if settings.on_failure is not None:
        # An episode that has failed before its first token has done nothing to be blamed for.
        blamed = torch.tensor([bool(x and not x.outage) for x in failures], dtype=torch.bool) & (lengths > 0)
        sources = [episode.prompt.source for episode in episodes]
        reward, unshaped = (_punished(x, blamed, sources, settings.on_failure) for x in (reward, unshaped))
    scores = map(Score, reward.tolist(), unshaped.tolist(), logged, failures)
    for episode, score in zip(episodes, scores, strict=True):
        by_token = None if score.failure else _by_token(parts, episode)
        episode.score = score if by_token is None else score._replace(token_rewards=by_token)


def _weighted_sum(parts: Sequence[Part], episode: Episode) -> float | Failure:
    """An episode's sum, or why it has none. An outage does not excuse a failure of the user's code."""
    total, failures, where = None, [], episode.prompt.where
    for part in parts:
        if isinstance(result := part.results.get(episode), Failure):
            failures.append(replace(result, text=f"{where}: {part.name}: {result.text}"))
        elif result and result.score is not None:
            for name, rewards, places in _placed_rewards(result, episode):
                if len(rewards) != len(places):
                    text = f"{name} has {len(rewards)} entries, where this sample needs {len(places)}"
                    failures.append(Failure(f"{where}: {part.name}: {text}"))
            total = (total or 0.0) + part.weight * result.score
            if not (_fits_float32(result.score) and _fits_float32(total)):
                failures.append(Failure(f"{where}: {part.name}: the score is {result.score}"))
    if failures:
        return min(failures, key=lambda failure: failure.outage)
    if total is None:
        return Failure(f"{where}: no part of the reward applies: every function returned None")
    return total


def _placed_rewards(grade: Grade, episode: Episode) -> Iterator[tuple[str, list[float], Sequence[int]]]:
    """Each list of rewards that the grade has: its name, itself, and the places in `ids` that it is for."""
    if episode.messages is not None and not episode.turn_ends:  # its tree is not at hand, as in `rlhf score`
        return
    if grade.token_rewards is not None:
        sampled = range(len(episode.ids)) if episode.mask is None else episode.mask.nonzero()[0].tolist()
        yield "token_rewards", grade.token_rewards, sampled
    if grade.turn_rewards is not None:
        ends = episode.turn_ends or [len(episode.ids) - 1]
        # The calls of an agent beyond a limit get empty replies. Their rewards are earned at the end.
        yield "turn_rewards", grade.turn_rewards[: len(ends) if episode.truncated else None], ends


def _by_token(parts: Sequence[Part], episode: Episode) -> np.ndarray | None:
    """The parts' weighted rewards for tokens and turns, at each of the episode's `ids`, if there are any."""
    column = None
    for part in parts:
        grade = part.results.get(episode)
        for _, rewards, places in _placed_rewards(grade, episode) if isinstance(grade, Grade) else ():
            column = np.zeros(len(episode.ids), np.float32) if column is None else column
            column[places] += part.weight * np.array(rewards)
    return column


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


def _logged(parts: Sequence[Part], episode: Episode) -> dict[str, float]:
    """Each part's score and its extras, by name, as far as the episode has them."""
    numbers: dict[str, float | None] = {}
    for part in parts:
        if isinstance(grade := part.results.get(episode), Grade):
            numbers |= {part.name: grade.score} | {f"{part.name}/{x}": grade.extras[x] for x in grade.extras}
    return {name: float(np.float32(x)) for name, x in numbers.items() if x is not None and _fits_float32(x)}


def _fits_float32(number: float) -> bool:
    return abs(number) <= _FLOAT32_MAX  # false for NaN too
