"""The gated delta rule over sequences that each start from a given state."""

import inspect
from importlib.metadata import distributions
from typing import NamedTuple

import torch
from packaging.version import Version
from torch import Tensor

from models.kernels.cohorts import plan_cohorts
from models.kernels.varlen import Lengths

CHUNK = 64  # tokens that either kernel takes at a time


class Steps(NamedTuple):
    """What the rule reads for each token. Each key head serves several value heads."""

    query: Tensor  # (rows, key heads, key width)
    key: Tensor
    value: Tensor  # (rows, value heads, value width)
    decay: Tensor  # (rows, value heads), as a logarithm
    strength: Tensor


def has_fla() -> bool:
    """Whether fla-core is installed, in at least the version that `in_fla` was checked against."""
    return any(Version(each.version) >= Version("0.6.2") for each in distributions(name="fla-core"))


def in_fla(steps: Steps, lengths: Lengths, states: Tensor | None) -> tuple[Tensor, Tensor]:
    """The outputs, and each sequence's last state as (sequences, value heads, key width, value width)."""
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule

    chunks = [(sequence, at) for sequence, rows in enumerate(lengths.each) for at in range(-(-rows // CHUNK))]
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
    """The same by transformers' loop. The sequences must be sorted by length."""
    from transformers.models.qwen3_5.modeling_qwen3_5 import torch_chunk_gated_delta_rule  # slow to import

    rule = inspect.unwrap(torch_chunk_gated_delta_rule)  # the wrapper calls an installed fla, even on a CPU
    padding = plan_cohorts(lengths.each, lengths.each, None, steps.value.device).queries
    counts, group = [shape[0] for shape in padding.shapes], steps.value.shape[1] // steps.key.shape[1]
    firsts = [None] * len(counts) if states is None else states.split(counts)
    outputs, lasts = [], []
    # A step of zeros leaves the state as it is.
    for first, query, key, *rest in zip(firsts, *map(padding.pad_with_zeros, steps), strict=True):
        output, last = rule(
            query.repeat_interleave(group, 2),
            key.repeat_interleave(group, 2),
            *rest,
            chunk_size=min(CHUNK, key.shape[1]),
            initial_state=first,
            output_final_state=True,
            use_qk_l2norm_in_kernel=True,
        )
        outputs.append(output)
        lasts.append(last)
    return padding.join(outputs), torch.cat(lasts)
