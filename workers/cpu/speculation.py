"""The kernels of vLLM 0.26's speculative decoding, in plain torch."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

_REJECTED = -1


def rejection_sample(
    sample: Callable[[Tensor, dict[int, torch.Generator]], Tensor],
    drafts: Tensor,
    counts: list[int],
    longest: int,
    ends: Tensor,
    draft_probs: None,
    logits: Tensor,
    bonus: Tensor,
    metadata: Any,
    **_: Any,
) -> Tensor:
    """Each request's accepted tokens. A draft is certain, so it stands where the policy draws the same."""
    request = torch.repeat_interleave(torch.tensor(counts))
    drawn = logits.argmax(1)
    if not metadata.all_greedy and len(logits):
        generators = {row: metadata.generators.get(each) for row, each in enumerate(request.tolist())}
        drawn = drawn.where(metadata.temperature[request] == 0, sample(logits.softmax(1), generators))
    tokens = torch.full((len(counts), longest + 1), _REJECTED, dtype=torch.int32)
    for row, (own, drafted) in enumerate(zip(drawn.split(counts), drafts.split(counts), strict=True)):
        accepted = int((own == drafted).cumprod(0).sum())
        tokens[row, : accepted + 1] = torch.cat([own, bonus[row]])[: accepted + 1]
    return tokens


def expand_batch_to_tokens(
    values: Tensor, ends: Tensor, tokens: int, replace_from: int = 0, replace_to: int = 0
) -> Tensor:
    counts = ends.diff(prepend=ends.new_zeros(1))
    return values.masked_fill(values == replace_from, replace_to).repeat_interleave(counts)
