"""Sequences as a few padded batches, for kernels that take no `cu_seqlens`."""

from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor


class Cohort(NamedTuple):
    """Sequences of similar length with equally many keys before their first query's, padded for one call."""

    queries: int
    keys: int
    # Its queries are in reverse, for the CPU's mask: SDPA's own is aligned top left, and has no window.
    is_reversed: bool


class Padding(NamedTuple):
    """Between rows that lie end to end and a batch of (sequences, length, ...) for each cohort."""

    shapes: list[torch.Size]
    rows: Tensor  # for each place in the batches; padding repeats a sequence's last row
    padded: Tensor  # the places that are padding
    places: Tensor  # for each row

    def pad(self, rows: Tensor) -> list[Tensor]:
        return self._batches(rows.index_select(0, self.rows))

    def pad_with_zeros(self, rows: Tensor) -> list[Tensor]:
        return self._batches(rows.index_select(0, self.rows).index_fill_(0, self.padded, 0))

    def join(self, batches: Sequence[Tensor]) -> Tensor:
        return torch.cat([batch.flatten(0, 1) for batch in batches]).index_select(0, self.places)

    def _batches(self, places: Tensor) -> list[Tensor]:
        parts = places.split([shape.numel() for shape in self.shapes])
        return [part.unflatten(0, shape) for part, shape in zip(parts, self.shapes, strict=True)]


class Plan(NamedTuple):
    cohorts: list[Cohort]  # in the order of their first sequences
    queries: Padding
    keys: Padding


@lru_cache(maxsize=16)  # all layers of a micro-batch share it
def plan_cohorts(
    query_lengths: tuple[int, ...], key_lengths: tuple[int, ...], window: int | None, device: torch.device
) -> Plan:
    members = defaultdict(list)
    for sequence, (queries, keys) in enumerate(zip(query_lengths, key_lengths, strict=True)):
        members[keys - queries, (queries - 1).bit_length()].append(sequence)
    cohorts = []
    for (before, _), sequences in members.items():
        queries = max(query_lengths[sequence] for sequence in sequences)
        cohorts.append(Cohort(queries, before + queries, before > 0 or queries > (window or queries)))

    def padding(lengths: tuple[int, ...], reverse: bool) -> Padding:
        starts, rows, is_real = torch.tensor(list(accumulate(lengths, initial=0))), [], []
        for cohort, sequences in zip(cohorts, members.values(), strict=True):
            own = starts.diff()[sequences, None]
            places = torch.arange(int(own.max()))
            places = places.flip(0) if reverse and cohort.is_reversed else places
            rows.append(starts[sequences, None] + places.minimum(own - 1))
            is_real.append(places < own)
        index, real = (torch.cat([part.flatten() for part in parts]) for parts in (rows, is_real))
        indices = index, (~real).nonzero()[:, 0], real.nonzero()[index[real].argsort(), 0]
        return Padding([part.shape for part in rows], *(x.to(device, non_blocking=True) for x in indices))

    return Plan(cohorts, padding(query_lengths, reverse=True), padding(key_lengths, reverse=False))
