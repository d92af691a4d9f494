"""In plain torch: paged attention and the other `torch.ops._C` kernels that vLLM 0.26's CPU back end calls.

Names and the order of arguments are vLLM's. Caches are (blocks, kv heads, block size, head_dim).
"""

import warnings
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

_ACTIVATIONS = (
    *("silu_and_mul", "mul_and_silu", "gelu_and_mul", "gelu_tanh_and_mul"),
    *("gelu_new", "gelu_fast", "gelu_quick", "relu_squared"),
)
_FP8 = torch.float8_e4m3fn
_FP8_MAX = torch.finfo(_FP8).max


@dataclass
class _Cohort:
    """Requests with equally many new tokens, which one attention call serves."""

    requests: Tensor  # (requests,)
    rows: Tensor  # (requests, new tokens), into the step's flat tokens
    mask: Tensor  # (requests, 1, new tokens, longest context)
    places: Tensor | None = None  # see `_places`; the same for all layers of a step


def compute_slot_mapping_kernel_impl(
    query_starts: Tensor, positions: Tensor, block_table: Tensor, slots: Tensor, block_size: int
) -> None:
    request = torch.repeat_interleave(query_starts.diff().long())
    positions = positions[: len(request)]
    slots[: len(request)] = (
        block_table[request, positions // block_size] * block_size + positions % block_size
    )


def get_scheduler_metadata(
    count: int,
    heads: int,
    kv_heads: int,
    head_dim: int,
    lengths: Tensor,
    dtype: torch.dtype,
    query_starts: Tensor,
    causal: bool,
    window: int,
    *_: Any,
) -> list[_Cohort]:
    """Runs once a step, for all layers."""
    new_tokens = query_starts[: count + 1].diff()
    cohorts = []
    for new in new_tokens[new_tokens > 0].unique().tolist():
        requests = (new_tokens == new).nonzero()[:, 0]
        positions = lengths[requests, None] - new + torch.arange(new)
        distance = positions[:, None, :, None] - torch.arange(int(lengths[requests].max()))
        mask = (distance >= 0) & (distance < window) if window > 0 else distance >= 0
        mask = mask if causal else mask[:, :, -1:].expand_as(mask)  # HRM's prompt sees all of itself
        cohorts.append(_Cohort(requests, query_starts[requests, None].long() + torch.arange(new), mask))
    return cohorts


def see_whole_images(
    cohorts: list[_Cohort], lengths: Tensor, images: dict[int, list[tuple[int, int]]]
) -> None:
    """Let an image's tokens see its later ones too. `images` has the first and last token of a request's."""
    for cohort in (each for each in cohorts if each.rows.shape[1] > 1):
        for mask, request in zip(cohort.mask[:, 0], cohort.requests.tolist(), strict=True):
            cached = int(lengths[request]) - len(mask)
            for first, last in (each for each in images[request] if each[1] >= cached):
                start = max(first, cached)
                block = mask[start - cached : last + 1 - cached, start : last + 1]
                block |= torch.ones_like(block).triu()


def cpu_attn_reshape_and_cache(
    key: Tensor, value: Tensor, key_cache: Tensor, value_cache: Tensor, slots: Tensor, *_: Any
) -> None:
    rows = (slots >= 0).nonzero()[:, 0]
    block, place = slots[rows] // key_cache.shape[2], slots[rows] % key_cache.shape[2]
    for cache, new in (key_cache, key[rows]), (value_cache, value[rows]):
        cache[block, :, place] = _to_fp8(new).view(torch.uint8) if cache.dtype == torch.uint8 else new


def cpu_attention_with_kv_cache(
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    output: Tensor,
    query_starts: Tensor,
    lengths: Tensor,
    scale: float,
    causal: bool,
    alibi: Tensor | None,
    window: Any,
    block_table: Tensor,
    soft_cap: float,
    cohorts: list[_Cohort],
    sinks: Tensor | None,
    *_: Any,
) -> None:
    is_plain = alibi is None and not soft_cap and sinks is None
    keys, values = _as_rows(key_cache), _as_rows(value_cache)
    for cohort in cohorts:
        if cohort.places is None:
            cohort.places = _places(cohort, block_table, key_cache)
        queries = query[cohort.rows].transpose(1, 2)  # (requests, heads, new tokens, head_dim)
        if is_plain and cohort.rows.shape[1] == 1 and keys.dtype == torch.float32:
            attended = _decode(queries, keys, values, cohort.places, cohort.mask, scale)
        else:
            key, value = (_as_float(F.embedding(cohort.places, each)) for each in (keys, values))
            attend = (
                partial(F.scaled_dot_product_attention, scale=scale, enable_gqa=True)
                if is_plain
                else partial(_with_altered_scores, scale=scale, alibi=alibi, soft_cap=soft_cap, sinks=sinks)
            )
            attended = attend(queries.float(), key, value, cohort.mask)
        output[cohort.rows] = attended.transpose(1, 2).to(output.dtype)


def _with_altered_scores(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor,
    scale: float,
    alibi: Tensor | None,
    soft_cap: float,
    sinks: Tensor | None,
) -> Tensor:
    key, value = (each.repeat_interleave(query.shape[1] // key.shape[1], 1) for each in (key, value))
    scores = query @ key.mT * scale
    if soft_cap:
        scores = soft_cap * (scores / soft_cap).tanh()
    if alibi is not None:
        scores += alibi[:, None, None] * torch.arange(key.shape[2])
    scores.masked_fill_(~mask, -torch.inf)
    total = scores.logsumexp(3, keepdim=True)
    return (scores - (total if sinks is None else total.logaddexp(sinks[:, None, None]))).exp() @ value


def _as_float(cached: Tensor) -> Tensor:
    """An FP8 cache is held as bytes. Its scales are 1."""
    return (cached.view(_FP8) if cached.dtype == torch.uint8 else cached).float()


def _as_rows(cache: Tensor) -> Tensor:
    """The cache's memory as (rows, head_dim). Keys and values alternate, so not all rows are its own."""
    head_dim = cache.shape[3]
    last = sum((size - 1) * stride for size, stride in zip(cache.shape[:3], cache.stride(), strict=False))
    return cache.as_strided((last // head_dim + 1, head_dim), (head_dim, 1))


def _places(cohort: _Cohort, block_table: Tensor, cache: Tensor) -> Tensor:
    """(requests, kv heads, longest context): each key's row in `_as_rows`.

    Where no query looks, it is the row of a key that one does: other blocks may hold anything.
    """
    _, kv_heads, block_size, head_dim = cache.shape
    seen = cohort.mask.any(2)[:, 0]
    tokens = torch.where(seen, torch.arange(seen.shape[1]), seen.byte().argmax(1, keepdim=True))
    blocks = block_table[cohort.requests[:, None], tokens // block_size].long()
    first_head = blocks * (cache.stride(0) // head_dim) + tokens % block_size
    return first_head[:, None] + torch.arange(kv_heads)[:, None] * (cache.stride(1) // head_dim)


def _decode(
    queries: Tensor, keys: Tensor, values: Tensor, places: Tensor, mask: Tensor, scale: float
) -> Tensor:
    """Attention for one new token of each request. It reads the cache in place, and copies none of it."""
    requests, heads, _, head_dim = queries.shape
    columns = places.repeat_interleave(heads // places.shape[1], 1).flatten(0, 1)
    row_starts = torch.arange(len(columns) + 1) * columns.shape[1]
    with warnings.catch_warnings(action="ignore"):  # that sparse tensors are in beta
        pattern = torch.sparse_csr_tensor(
            row_starts, columns.flatten(), torch.zeros(columns.numel()), (len(columns), len(keys))
        )
    scores = torch.sparse.sampled_addmm(pattern, queries.reshape(-1, head_dim), keys.T, beta=0, alpha=scale)
    weights = scores.values().view(requests, heads, 1, -1).masked_fill_(~mask, -torch.inf).softmax(3)
    attended = F.embedding_bag(columns, values, mode="sum", per_sample_weights=weights.view(columns.shape))
    return attended.view(queries.shape)


def eagle_step_slot_mapping_metadata_kernel_impl(
    positions: Tensor,
    block_table: Tensor,
    lengths: Tensor,
    next_positions: Tensor,
    slots: Tensor,
    block_size: int,
    context: int,
    no_slot: int,
) -> None:
    """Move each request's draft on by a token. One that leaves the context gets no slot."""
    requests, fits = torch.arange(len(positions)), positions + 1 < context
    moved = (positions + 1) * fits
    slots.fill_(no_slot)
    slots[requests] = (block_table[requests, moved // block_size] * block_size + moved % block_size).where(
        fits, no_slot
    )
    lengths[requests] = (lengths[requests] + 1).clamp(max=context).where(fits, 1)
    next_positions[requests] = moved


def dynamic_scaled_fp8_quant(quantised: Tensor, values: Tensor, scale: Tensor) -> None:
    scale.fill_(values.abs().max().float() / _FP8_MAX)
    quantised.copy_(_to_fp8(values.float() / scale))


def _to_fp8(values: Tensor) -> Tensor:
    return values.clamp(-_FP8_MAX, _FP8_MAX).to(_FP8)


def _looked_up_only(*_: Any) -> None:
    raise NotImplementedError("vLLM called an activation kernel that its CPU platform had switched off")


def install() -> None:
    kernels = (
        compute_slot_mapping_kernel_impl,
        get_scheduler_metadata,
        cpu_attn_reshape_and_cache,
        cpu_attention_with_kv_cache,
        eagle_step_slot_mapping_metadata_kernel_impl,
        dynamic_scaled_fp8_quant,
    )
    vars(torch.ops._C).update(
        {kernel.__name__: kernel for kernel in kernels},
        init_cpu_memory_env=lambda nodes: None,  # NUMA binding is left to the system
        **dict.fromkeys(_ACTIVATIONS, _looked_up_only),
    )
