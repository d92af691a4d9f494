"""Kimi's delta rule (KDA), with a decay for each channel of a key. See `Rule`.

With keys and queries of unit length, a token with the decays `a` and the strength `b` makes the state
`S = diag(a) S` and then `S + b k (v - k S)`. Its output is `q S`, over the root of the key's width.
"""

import os

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from models.kernels import recurrence
from models.kernels.recurrence import Steps, as_chunks, from_chunks, host_cu_seqlens, in_padded_batches
from models.kernels.varlen import Lengths

_TORCH_CHUNK = 16  # since each pair of a chunk's tokens has a decay for every channel


def in_fla(steps: Steps, lengths: Lengths, states: Tensor | None) -> tuple[Tensor, Tensor]:
    from fla.ops.kda import chunk_kda

    # fla-core 0.6 would take one backward kernel from TileLang, which vLLM's 0.1.9 can fail to compile.
    os.environ.setdefault("FLA_TILELANG", "0")
    output, states = chunk_kda(
        *(each[None] for each in steps),
        initial_state=states,
        output_final_state=True,
        use_qk_l2norm_in_kernel=True,
        cu_seqlens=lengths.cu_seqlens,
        cu_seqlens_cpu=host_cu_seqlens(lengths.each),
    )
    return output[0], states


def in_torch(steps: Steps, lengths: Lengths, states: Tensor | None) -> tuple[Tensor, Tensor]:
    return in_padded_batches(_by_chunk, steps, lengths, states)


def _by_chunk(steps: Steps, state: Tensor | None) -> tuple[Tensor, Tensor]:
    sequences, length, heads, width = steps.key.shape
    size = min(_TORCH_CHUNK, recurrence.CHUNK, length)
    query, key, *rest = (as_chunks(each.float(), size) for each in steps)
    query, key = (each * (each.square().sum(4, keepdim=True) + 1e-6).rsqrt() for each in (query, key))
    if state is None:
        state = key.new_zeros(sequences, heads, width, steps.value.shape[3])
    outputs = []
    for chunk in zip(query * width**-0.5, key, *rest, strict=True):
        output, state = checkpoint(_chunk, state, *chunk, use_reentrant=False, preserve_rng_state=False)
        outputs.append(output)
    return from_chunks(torch.stack(outputs), steps.value), state


def _chunk(
    state: Tensor, query: Tensor, key: Tensor, value: Tensor, decay: Tensor, strength: Tensor
) -> tuple[Tensor, Tensor]:
    """The steps are (sequences, heads, tokens, ...)."""
    total, strength = decay.cumsum(2), strength[..., None]
    later = key.new_ones(key.shape[2], key.shape[2], dtype=torch.bool).triu(1)[:, :, None]
    # (sequences, heads, reader, writer, width): what is left of each token's key when another reads it
    faded = (total[:, :, :, None] - total[:, :, None]).masked_fill(later, -torch.inf).exp() * key[:, :, None]
    by_keys, by_queries = (faded @ torch.stack([key, query], 4)).unbind(4)
    # What a token writes depends on what those before it have written.
    errors = strength * (value - (key * total.exp()) @ state)
    written = torch.linalg.solve_triangular(strength * by_keys, errors, upper=False, unitriangular=True)
    output = (query * total.exp()) @ state + by_queries @ written
    return output, total[:, :, -1, :, None].exp() * state + faded[:, :, -1].mT @ written
