"""Mamba-2's scan, as linear attention with the queries C, the keys B and the values x. See `Rule`.

A token with the decay `a` and the strength (or time step) `b` makes the state `a S + b k v`, and gives `q S`.
"""

import torch
from torch import Tensor

from models.kernels import recurrence
from models.kernels.recurrence import Steps, as_chunks, from_chunks, host_cu_seqlens, in_padded_batches
from models.kernels.varlen import Lengths


def in_fla(steps: Steps, lengths: Lengths, states: Tensor | None) -> tuple[Tensor, Tensor]:
    from fla.ops.simple_gla import chunk_simple_gla

    query, key, value, decay, strength = (each[None] for each in steps)
    group = value.shape[2] // key.shape[2]  # fla-core 0.6 wants a key head for each value head here
    output, states = chunk_simple_gla(
        query.repeat_interleave(group, 2),
        key.repeat_interleave(group, 2),
        (value * strength[..., None]).to(value.dtype),
        decay,
        scale=1.0,
        initial_state=states,
        output_final_state=True,
        cu_seqlens=lengths.cu_seqlens,
        cu_seqlens_cpu=host_cu_seqlens(lengths.each),
    )
    return output[0], states


def in_torch(steps: Steps, lengths: Lengths, states: Tensor | None) -> tuple[Tensor, Tensor]:
    return in_padded_batches(_by_chunk, steps, lengths, states)


def _by_chunk(steps: Steps, state: Tensor | None) -> tuple[Tensor, Tensor]:
    """All chunks attend within themselves at once. Only the states pass from one to the next."""
    size, key_heads = min(recurrence.CHUNK, steps.key.shape[1]), steps.key.shape[2]
    # Each is (chunks, sequences, key heads, 1 or the value heads of each, size, ...).
    query, key, value, decay, strength = (as_chunks(x, size).unflatten(2, (key_heads, -1)) for x in steps)
    value, total = value * strength[..., None], decay.cumsum(4)[..., None]
    later = key.new_ones(size, size, dtype=torch.bool).triu(1)
    fading = (total - total.mT).masked_fill(later, -torch.inf).exp()  # from a writer to a reader
    written, kept = key.mT @ (fading[..., -1, :, None] * value), total[..., -1:, :].exp()
    states = [torch.zeros_like(written[0]) if state is None else state.view_as(written[0])]
    for share, new in zip(kept, written, strict=True):
        states.append(share * states[-1] + new)
    output = (query @ key.mT * fading) @ value + total.exp() * (query @ torch.stack(states[:-1]))
    return from_chunks(output.flatten(2, 3), steps.value), states[-1].flatten(1, 2)
