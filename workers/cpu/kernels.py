"""Paged attention in plain torch: the `torch.ops._C` kernels that vLLM 0.26's CPU back end calls.

Names and the order of arguments are vLLM's. Caches are (blocks, kv heads, block size, head_dim).
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor


class _Cohort(NamedTuple):
    """Requests with equally many new tokens, which one attention call serves."""

    requests: Tensor  # (requests,)
    rows: Tensor  # (requests, new tokens), into the step's flat tokens
    mask: Tensor  # (requests, 1, new tokens, longest context)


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
    if not causal:
        raise NotImplementedError("only causal attention runs on a CPU")
    new_tokens = query_starts[: count + 1].diff()
    cohorts = []
    for new in new_tokens[new_tokens > 0].unique().tolist():
        requests = (new_tokens == new).nonzero()[:, 0]
        positions = lengths[requests, None] - new + torch.arange(new)
        distance = positions[:, None, :, None] - torch.arange(int(lengths[requests].max()))
        mask = (distance >= 0) & (distance < window) if window > 0 else distance >= 0
        cohorts.append(_Cohort(requests, query_starts[requests, None].long() + torch.arange(new), mask))
    return cohorts


def cpu_attn_reshape_and_cache(
    key: Tensor, value: Tensor, key_cache: Tensor, value_cache: Tensor, slots: Tensor, *_: Any
) -> None:
    rows = (slots >= 0).nonzero()[:, 0]
    block, place = slots[rows] // key_cache.shape[2], slots[rows] % key_cache.shape[2]
    key_cache[block, :, place] = key[rows]
    value_cache[block, :, place] = value[rows]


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
    if alibi is not None or soft_cap or sinks is not None:
        raise NotImplementedError("ALiBi, soft-capping and attention sinks do not run on a CPU")
    for requests, rows, mask in cohorts:
        context = mask.shape[-1]
        blocks = block_table[requests, : -(-context // key_cache.shape[2])].long()
        key, value = (
            cache.index_select(0, blocks.flatten())
            .unflatten(0, blocks.shape)
            .transpose(1, 2)
            .flatten(2, 3)[:, :, :context]
            .float()
            for cache in (key_cache, value_cache)
        )
        queries = query[rows].transpose(1, 2).float()
        attended = F.scaled_dot_product_attention(queries, key, value, mask, scale=scale, enable_gqa=True)
        output[rows] = attended.transpose(1, 2).to(output.dtype)


def _looked_up_only(*_: Any) -> None:
    raise NotImplementedError("vLLM called an activation kernel that its CPU platform had switched off")


def install() -> None:
    kernels = (
        compute_slot_mapping_kernel_impl,
        get_scheduler_metadata,
        cpu_attn_reshape_and_cache,
        cpu_attention_with_kv_cache,
    )
    vars(torch.ops._C).update(
        {kernel.__name__: kernel for kernel in kernels},
        init_cpu_memory_env=lambda nodes: None,  # NUMA binding is left to the system
        **dict.fromkeys(("silu_and_mul", "gelu_new", "gelu_fast", "relu_squared"), _looked_up_only),
    )
