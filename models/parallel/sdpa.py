"""Remove-padding attention through torch's SDPA, for CPUs and for what FlashAttention does not cover."""

from collections import defaultdict
from functools import lru_cache
from itertools import accumulate
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from models.parallel.packing import Pack


class _Cohort(NamedTuple):
    """Segments of similar length behind equally long prompts, padded at their ends for one call."""

    segments: int
    queries: int
    keys: int


class _Plan(NamedTuple):
    cohorts: list[_Cohort]
    query_index: Tensor  # the pack's rows for all cohorts, one after another
    key_index: Tensor
    output_index: Tensor  # for each of the pack's rows, its place among the cohorts' outputs


def sdpa(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    pack: Pack,
    scale: float | None = None,
    window: int | None = None,
) -> Tensor:
    """A few calls serve all segments, and memory grows linearly with their lengths."""
    plan = _plan(tuple(pack.query_lengths), tuple(pack.key_lengths), window, query.device)
    query_rows = [cohort.segments * cohort.queries for cohort in plan.cohorts]
    key_rows = [cohort.segments * cohort.keys for cohort in plan.cohorts]
    queries = query.index_select(0, plan.query_index).split(query_rows)
    keys, values = (each.index_select(0, plan.key_index).split(key_rows) for each in (key, value))
    outputs = []
    for cohort, *inputs in zip(plan.cohorts, queries, keys, values, strict=True):
        q, k, v = (each.unflatten(0, (cohort.segments, -1)).transpose(1, 2) for each in inputs)
        mask = _mask_for_reversed_queries(cohort, window, query) if _needs_mask(cohort, window) else None
        output = F.scaled_dot_product_attention(
            q, k, v, mask, is_causal=mask is None, scale=scale, enable_gqa=True
        )
        outputs.append(output.transpose(1, 2).flatten(0, 1))
    return torch.cat(outputs).index_select(0, plan.output_index)


def _needs_mask(cohort: _Cohort, window: int | None) -> bool:
    """SDPA's own causal mask is aligned at the top left, and has no window."""
    return cohort.queries < cohort.keys or (window or cohort.keys) < cohort.keys


def _mask_for_reversed_queries(cohort: _Cohort, window: int | None, like: Tensor) -> Tensor:
    """With the last query first, an entry depends on row + column alone, so one vector holds them all."""
    distance = cohort.keys - 1 - torch.arange(cohort.queries + cohort.keys - 1, device=like.device)
    unseen = (distance < 0) | (distance >= (window or cohort.keys))
    return like.new_zeros(len(unseen)).masked_fill(unseen, -torch.inf).unfold(0, cohort.keys, 1)


@lru_cache(maxsize=16)  # all layers of a micro-batch share it
def _plan(
    query_lengths: tuple[int, ...], key_lengths: tuple[int, ...], window: int | None, device: torch.device
) -> _Plan:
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
        cohorts.append(cohort := _Cohort(len(segments), query_rows.shape[1], key_rows.shape[1]))
        if _needs_mask(cohort, window):
            query_rows, real = query_rows.flip(1), real.flip(1)
        query_index.append(query_rows.flatten())
        key_index.append(key_rows.flatten())
        is_real.append(real.flatten())
    rows, places = torch.cat(query_index), torch.cat(is_real).nonzero()[:, 0]
    indices = rows, torch.cat(key_index), places[rows[places].argsort()]
    return _Plan(cohorts, *(each.to(device, non_blocking=True) for each in indices))
