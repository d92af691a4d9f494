"""Remove-padding attention through torch's SDPA, for CPUs and for what FlashAttention does not cover."""

import torch
import torch.nn.functional as F
from torch import Tensor

from models.parallel.cohorts import Cohort, plan_cohorts
from models.parallel.packing import Pack


def sdpa(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    pack: Pack,
    scale: float | None = None,
    window: int | None = None,
) -> Tensor:
    """A few calls serve all segments, and memory grows linearly with their lengths."""
    plan = plan_cohorts(pack, window, query.device)
    query_rows = [cohort.segments * cohort.queries for cohort in plan.cohorts]
    key_rows = [cohort.segments * cohort.keys for cohort in plan.cohorts]
    queries = query.index_select(0, plan.query_index).split(query_rows)
    keys, values = (each.index_select(0, plan.key_index).split(key_rows) for each in (key, value))
    outputs = []
    for cohort, *inputs in zip(plan.cohorts, queries, keys, values, strict=True):
        q, k, v = (each.unflatten(0, (cohort.segments, -1)).transpose(1, 2) for each in inputs)
        mask = _mask_for_reversed_queries(cohort, window, query) if cohort.is_reversed else None
        output = F.scaled_dot_product_attention(
            q, k, v, mask, is_causal=mask is None, scale=scale, enable_gqa=True
        )
        outputs.append(output.transpose(1, 2).flatten(0, 1))
    return torch.cat(outputs).index_select(0, plan.output_index)


def _mask_for_reversed_queries(cohort: Cohort, window: int | None, like: Tensor) -> Tensor:
    """With the last query first, an entry depends on row + column alone, so one vector holds them all."""
    distance = cohort.keys - 1 - torch.arange(cohort.queries + cohort.keys - 1, device=like.device)
    unseen = (distance < 0) | (distance >= (window or cohort.keys))
    return like.new_zeros(len(unseen)).masked_fill(unseen, -torch.inf).unfold(0, cohort.keys, 1)
