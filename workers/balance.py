"""Dividing a batch among ranks and micro-batches."""

import heapq
from bisect import bisect_left, insort
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from itertools import batched
from math import inf

import torch

from models.trees import runs_of
from workers.batch import Batch


def as_computed(batch: Batch, prefix: int, shares: bool, state_tokens: int) -> Batch:
    """A batch of which only the lengths have a meaning: they are the tokens that it costs a model.

    Every prompt gains a `prefix`. Unless the model `shares` them, each run of a response computes its
    ancestors again. Otherwise a run costs `state_tokens` more, for the recurrent state that it starts from.
    """
    prompts, group = batch.prompt_lengths + prefix, batch.group
    extra = state_tokens if shares else prompts[group]
    if "after" in batch:
        trees = zip(batch.prompt_lengths[group].tolist(), batch.split(batch["after"]), strict=True)
        depths = [[len(above) for above, _ in runs_of(at, len(after), after.numpy())] for at, after in trees]
        costs = [state_tokens * len(own) if shares else prefix * len(own) + sum(own) for own in depths]
        extra = torch.tensor(costs, dtype=torch.long)
    prompts = prompts if shares else torch.zeros_like(prompts)
    return replace(batch, prompt_lengths=prompts, response_lengths=batch.response_lengths + extra)


def spread_evenly(costs: Sequence[float], bins: int) -> list[list[int]]:
    """The indices for each bin: the costliest item first, each to the lightest bin."""
    loads = [(0.0, index) for index in range(bins)]
    members: list[list[int]] = [[] for _ in range(bins)]
    for item in sorted(range(len(costs)), key=lambda item: -costs[item]):
        load, lightest = loads[0]
        heapq.heapreplace(loads, (load + costs[item], lightest))
        members[lightest].append(item)
    return [sorted(items) for items in members]


def rank_shares(batch: Batch, ranks: int) -> list[list[int]]:
    """The responses of each data-parallel rank. Groups stay whole unless there are too few to balance."""
    costs, rows = _parts(batch, inf)
    if max(costs, default=0) > (limit := sum(costs) / (2 * ranks)):
        costs, rows = _parts(batch, limit)
    return [sorted(row for part in parts for row in rows[part]) for parts in spread_evenly(costs, ranks)]


def micro_batches(batch: Batch, budget: float, aim: int = 1) -> list[list[int]]:
    """The responses of each micro-batch; at least `aim` if possible. A unit above the budget runs alone."""
    if aim > 1:
        budget = min(budget, sum(_parts(batch, inf)[0]) / aim)
    costs, rows = _parts(batch, budget)
    members: list[list[int]] = []
    room: list[tuple[float, int]] = []  # sorted, so that each part finds its tightest fit
    for part in sorted(range(len(costs)), key=lambda part: -costs[part]):
        fit = bisect_left(room, (costs[part], 0))
        if fit == len(room):
            room.append((budget, len(members)))
            members.append([])
        free, index = room.pop(fit)
        members[index] += rows[part]
        insort(room, (free - costs[part], index))
    return members


def _parts(batch: Batch, limit: float) -> tuple[list[float], list[list[int]]]:
    """Each group, cut between units wherever it would cost more than `limit`: costs and responses."""
    prompt_lengths, lengths = batch.prompt_lengths.tolist(), batch.response_lengths.tolist()
    groups = defaultdict(list)
    for row, prompt in enumerate(batch.group.tolist()):
        groups[prompt].append(row)

    costs: list[float] = []
    rows: list[list[int]] = []
    for prompt, siblings in groups.items():
        part: list[int] = []
        tokens = prompt_lengths[prompt]
        fits = tokens + sum(map(lengths.__getitem__, siblings)) <= limit
        for unit in batched(siblings, len(siblings) if fits else batch.unit):
            more = sum(map(lengths.__getitem__, unit))
            if part and tokens + more > limit:
                costs.append(tokens)
                rows.append(part)
                part, tokens = [], prompt_lengths[prompt]
            part += unit
            tokens += more
        costs.append(tokens)
        rows.append(part)
    return costs, rows
