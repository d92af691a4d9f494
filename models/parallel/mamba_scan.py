"""Mamba-2's scan, as linear attention with the queries C, the keys B and the values x. See `Rule`.

A token with the decay `a` and the strength (or time step) `b` makes the state `a S + b k v`, and gives `q S`.

It is batched matmuls on any device. fla-core 0.6's `simple_gla` needs a copy of the keys for each head, and
refuses its backward pass on Hopper under Triton 3.6. vLLM's kernels have none.
"""

from functools import partial

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from models.kernels import recurrence
from models.kernels.recurrence import Steps, as_chunks, from_chunks, in_padded_batches
from models.kernels.varlen import Lengths
from models.parallel.compiled import fused


def scan(steps: Steps, lengths: Lengths, states: Tensor | None) -> tuple[Tensor, Tensor]:
    """States are (sequences, key heads, key width, each one's value heads, value width)."""
    recomputed = partial(checkpoint, _by_chunk, use_reentrant=False, preserve_rng_state=False)
    return in_padded_batches(recomputed, steps, lengths, states)


def _by_chunk(steps: Steps, state: Tensor | None) -> tuple[Tensor, Tensor]:
    """All chunks attend within themselves at once. Only the float32 states pass from one to the next."""
    sequences, _, key_heads, width = steps.key.shape
    # Each is (chunks x sequences, key heads, 1 or each one's value heads, size, ...).
    query, key, value, decay, strength = (
        as_chunks(each, recurrence.CHUNK).contiguous().flatten(0, 1).unflatten(1, (key_heads, -1))
        for each in steps
    )
    total = decay.cumsum(3)
    within = _faded(query @ key.mT, total, strength) @ value
    written = key[:, :, 0].mT @ _at_the_end(value, total, strength)
    written = written.view(-1, sequences, key_heads, width, *value.shape[2::2])
    kept = total[..., -1].exp().view(-1, sequences, key_heads, 1, value.shape[2], 1)
    state = torch.zeros_like(written[0], dtype=torch.float32) if state is None else state
    firsts = []
    for share, new in zip(kept, written, strict=True):
        firsts.append(state.to(value.dtype))
        state = torch.addcmul(new, share, state)
    output = _added(within, query[:, :, 0] @ torch.cat(firsts).flatten(3), total)
    return from_chunks(output.unflatten(0, (-1, sequences)).flatten(2, 3), steps.value), state


@fused
def _faded(scores: Tensor, total: Tensor, strength: Tensor) -> Tensor:
    """For each value head, how much a token reads of itself and of each one before it in the chunk."""
    is_later = scores.new_ones(scores.shape[3:], dtype=torch.bool).triu(1)
    fading = (total[..., None] - total[..., None, :]).masked_fill(is_later, -torch.inf).exp()
    return (scores * fading * strength[..., None, :]).to(scores.dtype)


@fused
def _at_the_end(value: Tensor, total: Tensor, strength: Tensor) -> Tensor:
    """What is left of each value when its chunk ends, as (chunks, key heads, size, each one's values)."""
    left = value * (strength * (total[..., -1:] - total).exp())[..., None]
    return left.to(value.dtype).transpose(2, 3).flatten(3)


@fused
def _added(within: Tensor, carried: Tensor, total: Tensor) -> Tensor:
    """The outputs from the chunk's own tokens, and the faded ones from the state that it began with."""
    carried = carried.unflatten(3, (within.shape[2], -1)).transpose(2, 3)
    return (within + total.exp()[..., None] * carried).to(within.dtype)
