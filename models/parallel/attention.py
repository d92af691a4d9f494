"""Causal attention over a pack, with shared prompts and Ulysses context parallelism."""

from collections.abc import Callable, Sequence
from functools import cache
from importlib.util import find_spec

import torch
import torch.nn.functional as F
from megatron.core import parallel_state, tensor_parallel
from torch import Tensor
from torch.nn.attention.varlen import varlen_attn

from models.parallel.packing import Pack
from models.parallel.sdpa import sdpa
from models.parallel.spans import split_heads

_WIDEST_FLASH_HEAD, _FLASH_HEAD_MULTIPLE = 256, 8  # FlashAttention has no float32 kernels either


def attend(
    query: Tensor, key: Tensor, value: Tensor, pack: Pack, scale: float | None, window: int | None
) -> Tensor:
    """Inputs and output are (tokens / cp, this tensor-parallel rank's heads, head_dim).

    With a `window`, a token sees so many tokens, itself included.
    """
    group = parallel_state.get_context_parallel_group()
    if group.size() == 1:
        return _attend_whole(query, key, value, pack, scale, window)

    shares = split_heads(query.shape[1], key.shape[1], group.size())
    outgoing = [
        torch.cat([query[:, q.start : q.stop], key[:, kv.start : kv.stop], value[:, kv.start : kv.stop]], 1)
        for q, kv in shares
    ]
    q, kv = shares[group.rank()]
    query, key, value = to_all_tokens(outgoing).split([len(q), len(kv), len(kv)], 1)
    output = _attend_whole(query.contiguous(), key.contiguous(), value.contiguous(), pack, scale, window)
    return to_all_heads(output, [len(q) for q, _ in shares])


def to_all_tokens(heads: Sequence[Tensor]) -> Tensor:
    """From (tokens / cp, a rank's heads, width) for each rank of the group to (tokens, own heads, width)."""
    group = parallel_state.get_context_parallel_group()
    sizes = [part.numel() for part in heads]
    flat = torch.cat([part.flatten() for part in heads])
    incoming = tensor_parallel.all_to_all(group, flat, [sizes[group.rank()]] * group.size(), sizes)
    return incoming.view(-1, *heads[group.rank()].shape[1:])


def to_all_heads(own: Tensor, heads: Sequence[int]) -> Tensor:
    """The way back, to (tokens / cp, all heads, width). `heads` is how many each rank has."""
    group = parallel_state.get_context_parallel_group()
    tokens, width = len(own) // group.size(), own.shape[2]
    sizes = [tokens * count * width for count in heads]
    incoming = tensor_parallel.all_to_all(group, own.flatten(), sizes, [sizes[group.rank()]] * group.size())
    return torch.cat([part.view(tokens, -1, width) for part in incoming.split(sizes)], 1)


def _attend_whole(
    query: Tensor, key: Tensor, value: Tensor, pack: Pack, scale: float | None, window: int | None
) -> Tensor:
    if pack.key_index is not None:
        key, value = key.index_select(0, pack.key_index), value.index_select(0, pack.key_index)
    width = query.shape[2]
    if not query.is_cuda or query.dtype == torch.float32 or width > _WIDEST_FLASH_HEAD:
        return sdpa(query, key, value, pack, scale, window)
    if padding := -width % _FLASH_HEAD_MULTIPLE:  # zeros change no score
        query, key, value = (F.pad(each, (0, padding)) for each in (query, key, value))
        return _gpu_kernel()(query, key, value, pack, scale or width**-0.5, window)[:, :, :width]
    return _gpu_kernel()(query, key, value, pack, scale, window)


@cache
def _gpu_kernel() -> Callable[..., Tensor]:
    return flash_attn if find_spec("flash_attn") else torch_flash


# Like `sdpa`, both align the causal mask at the bottom right, so a response sees the whole of its prompt.


def flash_attn(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    pack: Pack,
    scale: float | None = None,
    window: int | None = None,
) -> Tensor:
    from flash_attn import flash_attn_varlen_func

    reach = (window - 1, 0) if window else (-1, -1)
    return flash_attn_varlen_func(
        query, key, value, *_bounds(pack), softmax_scale=scale, causal=True, window_size=reach
    )


def torch_flash(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    pack: Pack,
    scale: float | None = None,
    window: int | None = None,
) -> Tensor:
    reach = (window - 1 if window else -1, 0)
    return varlen_attn(query, key, value, *_bounds(pack), scale=scale, window_size=reach)  # type: ignore[return-value]


def _bounds(pack: Pack) -> tuple[Tensor, Tensor, int, int]:
    return pack.cu_seqlens_q, pack.cu_seqlens_k, max(pack.query_lengths), max(pack.key_lengths)
