"""The gated delta rule, with one decay for each head. See `Rule`."""

import inspect

import torch
from torch import Tensor

from models.kernels import recurrence
from models.kernels.recurrence import Steps, in_padded_batches
from models.kernels.varlen import Lengths


def in_fla(steps: Steps, lengths: Lengths, states: Tensor | None) -> tuple[Tensor, Tensor]:
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule

    size = recurrence.CHUNK
    chunks = [(sequence, at) for sequence, rows in enumerate(lengths.each) for at in range(-(-rows // size))]
    output, states = chunk_gated_delta_rule(
        *(each[None] for each in steps),
        initial_state=states,
        output_final_state=True,
        use_qk_l2norm_in_kernel=True,
        cu_seqlens=lengths.cu_seqlens,
        # To find these itself, it would wait for the GPU.
        chunk_indices=torch.tensor(chunks, dtype=torch.int32).to(steps.key.device, non_blocking=True),
    )
    return output[0], states


def in_torch(steps: Steps, lengths: Lengths, states: Tensor | None) -> tuple[Tensor, Tensor]:
    return in_padded_batches(_transformers_loop, steps, lengths, states)


def _transformers_loop(steps: Steps, states: Tensor | None) -> tuple[Tensor, Tensor]:
    from transformers.models.qwen3_5.modeling_qwen3_5 import torch_chunk_gated_delta_rule  # slow to import

    rule = inspect.unwrap(torch_chunk_gated_delta_rule)  # the wrapper calls an installed fla, even on a CPU
    query, key, value, *gates = steps
    group = value.shape[2] // key.shape[2]
    return rule(
        *(query.repeat_interleave(group, 2), key.repeat_interleave(group, 2), value, *gates),
        chunk_size=min(recurrence.CHUNK, key.shape[1]),
        initial_state=states,
        output_final_state=True,
        use_qk_l2norm_in_kernel=True,
    )
