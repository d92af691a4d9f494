"""Scores as metrics, and as lines on the console."""

from collections import defaultdict
from collections.abc import Sequence
from math import comb, isnan
from statistics import fmean

import numpy as np

from rlhf import console
from rlhf.episode import Episode, Group, Score, episodes_of
from rlhf.plugins.runner import Failure

PASS_MARK = 1.0


def scores_of(episodes: Sequence[Episode]) -> list[Score]:
    return [each.score for each in episodes if each.score]


def failures_of(episodes: Sequence[Episode]) -> list[Failure]:
    return [score.failure for score in scores_of(episodes) if score.failure]


def reward_metrics(episodes: Sequence[Episode]) -> dict[str, float]:
    rewards = [each.reward for each in scores_of(episodes) if not isnan(each.reward)]
    spread = {}
    if rewards:
        spread = {
            "reward/std": float(np.std(rewards)),
            "reward/min": min(rewards),
            "reward/max": max(rewards),
        }
    return _means(episodes, "reward/mean") | spread | failure_metrics(episodes)


def failure_metrics(episodes: Sequence[Episode], prefix: str = "reward/") -> dict[str, float]:
    failures = failures_of(episodes)
    return {f"{prefix}failed": len(failures), f"{prefix}outages": sum(each.outage for each in failures)}


def source_metrics(episodes: Sequence[Episode], with_rewards: bool = True) -> dict[str, float]:
    """For each source among a step's prompts, its share of the episodes and their mean reward."""
    metrics: dict[str, float] = {}
    for source, own in _by_source(episodes).items():
        metrics[f"source/{source}/share"] = len(own) / len(episodes)
        if with_rewards and (mean := _means(own, "mean").get("mean")) is not None:
            metrics[f"source/{source}/reward"] = mean
    return metrics


def validation_metrics(groups: Sequence[Group]) -> dict[str, float]:
    """Over all rows as `val/...`, and for each data_source as `val/<source>/...`."""
    subsets = {"val": groups} | {f"val/{source}": own for source, own in _by_source(groups).items()}
    metrics: dict[str, float] = {}
    for prefix, subset in subsets.items():
        episodes = episodes_of(subset)
        own = _means(episodes, "reward") | failure_metrics(episodes, "") | _pass_rates(subset)
        metrics |= {f"{prefix}/{name}": value for name, value in own.items()}
    return metrics


def show_scores(places: Sequence[str], episodes: Sequence[Episode]) -> None:
    """A line for each episode: its place, its reward, the parts of that, and the end of its text."""
    for place, episode, score in zip(places, episodes, scores_of(episodes), strict=True):
        parts = [f"{name} {value:g}" for name, value in score.parts.items()]
        failure, text = score.failure, episode.text
        reward = ("outage" if failure.outage else "failed") if failure else f"reward {score.reward:g}"
        shown = text if len(text) <= 80 else f"...{text[-77:]}"
        console.say(f"{place}: {'  '.join([reward, *parts])}  {shown!r}")
    if failures := failures_of(episodes):
        console.warn(f"{len(failures)} failed. The first: {failures[0].text}")


def _by_source[Item: (Episode, Group)](items: Sequence[Item]) -> dict[str, Sequence[Item]]:
    sources = sorted({each.prompt.source for each in items if each.prompt.source})
    return {source: [each for each in items if each.prompt.source == source] for source in sources}


def _means(episodes: Sequence[Episode], whole: str) -> dict[str, float]:
    """The mean reward under the name `whole`, and each part's mean over the episodes that have it."""
    columns: dict[str, list[float]] = defaultdict(list)
    for score in scores_of(episodes):
        columns[whole] += [] if isnan(score.reward) else [score.reward]
        for name, value in score.parts.items():
            columns[f"reward/{name}"].append(value)
    return {name: fmean(values) for name, values in columns.items() if values}


def _pass_rates(groups: Sequence[Group]) -> dict[str, float]:
    """The chance that k of a prompt's scored episodes, drawn without replacement, hold one that passes."""
    drawn, counts = max((len(group.episodes) for group in groups), default=0), []
    for group in groups:
        if scored := [score for score in scores_of(group.episodes) if not isnan(score.unshaped)]:
            counts.append((len(scored), sum(x.unshaped < PASS_MARK or bool(x.failure) for x in scored)))
    if drawn < 2 or not counts:
        return {}
    return {
        f"pass@{k}": fmean(1 - comb(misses, min(k, n)) / comb(n, min(k, n)) for n, misses in counts)
        for k in sorted({drawn, *(2**power for power in range(drawn.bit_length()))})
    }
