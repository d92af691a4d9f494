"""Scores as metrics, and as lines on the console."""

from collections.abc import Sequence
from math import comb, nan
from statistics import fmean

import torch
from torch import Tensor

from rlhf import console
from rlhf.data.prompts import Prompt
from rlhf.rewards.scores import Scores

PASS_MARK = 1.0


def reward_metrics(scores: Scores) -> dict[str, float]:
    columns = {f"reward/{name}": values for name, values in {"mean": scores.reward, **scores.parts}.items()}
    return _means(columns) | failure_metrics(scores)


def failure_metrics(scores: Scores) -> dict[str, float]:
    return {"reward/failed": int(scores.failed.sum()), "reward/outages": int(scores.outages.sum())}


def source_metrics(prompts: Sequence[Prompt], group: Tensor, scores: Scores) -> dict[str, float]:
    """For each source among a step's prompts, its share of the samples and their mean reward."""
    metrics: dict[str, float] = {}
    for source, rows in _rows_by_source(prompts, group).items():
        metrics |= _means({f"source/{source}/share": rows, f"source/{source}/reward": scores.reward[rows]})
    return metrics


def _rows_by_source(prompts: Sequence[Prompt], group: Tensor) -> dict[str, Tensor]:
    sources = sorted({prompt.source for prompt in prompts if prompt.source})
    return {
        source: torch.tensor([prompt.source == source for prompt in prompts])[group] for source in sources
    }


def validation_metrics(prompts: Sequence[Prompt], group: Tensor, scores: Scores) -> dict[str, float]:
    """Over all rows as `val/...`, and for each data_source as `val/<source>/...`."""
    subsets = {"val": torch.ones(len(group), dtype=torch.bool)}
    subsets |= {f"val/{source}": rows for source, rows in _rows_by_source(prompts, group).items()}
    columns = {"reward": scores.reward} | {f"reward/{name}": each for name, each in scores.parts.items()}
    failed, outages = scores.failed, scores.outages
    passed = ((scores.unshaped >= PASS_MARK) & ~failed).float().masked_fill(scores.unshaped.isnan(), nan)
    metrics: dict[str, float] = {}
    for prefix, rows in subsets.items():
        own = _means({name: values[rows] for name, values in columns.items()})
        own |= {"failed": int(failed[rows].sum()), "outages": int(outages[rows].sum())}
        own |= _pass_rates(group[rows], passed[rows])
        metrics |= {f"{prefix}/{name}": value for name, value in own.items()}
    return metrics


def show_scores(places: list[str], scores: Scores) -> None:
    """A line for each response: its place, its reward, the parts of that, and the end of its text."""
    for row, place in enumerate(places):
        parts = [f"{name} {each[row]:g}" for name, each in scores.parts.items() if not each[row].isnan()]
        failure = scores.failures[row]
        reward = ("outage" if failure.outage else "failed") if failure else f"reward {scores.reward[row]:g}"
        text = scores.texts[row]
        shown = text if len(text) <= 80 else f"...{text[-77:]}"
        console.say(f"{place}: {'  '.join([reward, *parts])}  {shown!r}")
    if scores.first_error:
        console.warn(f"{int(scores.failed.sum())} failed. The first: {scores.first_error}")


def _means(columns: dict[str, Tensor]) -> dict[str, float]:
    return {name: each.double().nanmean().item() for name, each in columns.items() if not each.isnan().all()}


def _pass_rates(group: Tensor, passed: Tensor) -> dict[str, float]:
    """The chance that k of a prompt's scored samples, drawn without replacement, hold one that passes."""
    drawn = int(group.bincount(minlength=1).max())
    scored, wrong = (group.bincount(each.double()).long().tolist() for each in (~passed.isnan(), passed == 0))
    counts = [(n, misses) for n, misses in zip(scored, wrong, strict=True) if n]
    if drawn < 2 or not counts:
        return {}
    return {
        f"pass@{k}": fmean(1 - comb(misses, min(k, n)) / comb(n, min(k, n)) for n, misses in counts)
        for k in sorted({drawn, *(2**power for power in range(drawn.bit_length()))})
    }
