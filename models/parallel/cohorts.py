"""A pack's segments as a few padded batches, for kernels that take no `cu_seqlens`."""

from collections import defaultdict
from functools import lru_cache
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from models.parallel.packing import Pack


class Cohort(NamedTuple):
    """Segments of similar length behind equally long prompts, padded at their ends for one call."""

    segments: int
    queries: int
    keys: int
    # Its queries are in reverse, for `sdpa`'s mask: SDPA's own is aligned top left, and has no window.
    is_reversed: bool


class Plan(NamedTuple):
    cohorts: list[Cohort]
    query_index: Tensor  # the pack's rows for all cohorts, one after another
    key_index: Tensor
    output_index: Tensor  # for each of the pack's rows, its place among the cohorts' outputs


def plan_cohorts(pack: Pack, window: int | None, device: torch.device) -> Plan:
    return _plan(tuple(pack.query_lengths), tuple(pack.key_lengths), window, device)


@lru_cache(maxsize=16)  # all layers of a micro-batch share it
def _plan(
    query_lengths: tuple[int, ...], key_lengths: tuple[int, ...], window: int | None, device: torch.device
) -> Plan:
    members = defaultdict(list)
    for segment, (queries, keys) in enumerate(zip(query_lengths, key_lengths, strict=True)):
        if queries:
            members[keys - queries, (queries - 1).bit_length()].append(segment)

    def padded_rows(lengths: tuple[int, ...], segments: list[int]) -> tuple[Tensor, Tensor]:
        """(segments, longest): their rows, in which padding repeats the last; and which are no padding."""
        own = torch.tensor([lengths[segment] for segment in segments])[:, None]
        starts = torch.tensor(list(accumulate(lengths, initial=0)))[segments, None]
        places = torch.arange(int(own.max()))
        return starts + places.minimum(own - 1), places < own

    cohorts, query_index, key_index, is_real = [], [], [], []
    for segments in members.values():
        query_rows, real = padded_rows(query_lengths, segments)
        key_rows, _ = padded_rows(key_lengths, segments)
        queries, keys = query_rows.shape[1], key_rows.shape[1]
        cohorts.append(Cohort(len(segments), queries, keys, min(queries, window or keys) < keys))
        if cohorts[-1].is_reversed:
            query_rows, real = query_rows.flip(1), real.flip(1)
        query_index.append(query_rows.flatten())
        key_index.append(key_rows.flatten())
        is_real.append(real.flatten())
    rows, places = torch.cat(query_index), torch.cat(is_real).nonzero()[:, 0]
    indices = rows, torch.cat(key_index), places[rows[places].argsort()]
    return Plan(cohorts, *(each.to(device, non_blocking=True) for each in indices))
