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
    request = drafting_requests(ends, len(drafts))[1]
    drawn = logits.argmax(1)
    if not metadata.all_greedy and len(logits):
        generators = {row: metadata.generators.get(each) for row, each in enumerate(request.tolist())}
        drawn = drawn.where(metadata.temperature[request] == 0, sample(logits.softmax(1), generators))
    return accepted_tokens(drafts, drawn, bonus, ends, longest)


def drafting_requests(ends: Tensor, drafts: int) -> tuple[Tensor, Tensor]:
    """The row of each drafted token, and its request. Request i's rows stop at `ends[i]`."""
    rows = torch.arange(drafts, device=ends.device)
    return rows, torch.searchsorted(ends.long(), rows, right=True)


def accepted_tokens(drafts: Tensor, drawn: Tensor, bonus: Tensor, ends: Tensor, longest: int) -> Tensor:
    """(requests, longest + 1): the policy's own draws, up to the first that differs from the draft.

    After a draft that is right throughout comes the request's `bonus` token.
    """
    rows, requests = drafting_requests(ends, len(drafts))
    counts = ends.diff(prepend=ends.new_zeros(1)).long()
    places = rows - (ends - counts)[requests]
    tokens = torch.full((len(ends), longest + 1), _REJECTED, dtype=torch.int32, device=ends.device)
    tokens.scatter_(1, counts[:, None], bonus.int())
    tokens[requests, places] = drawn.int()
    follows_a_miss = torch.zeros_like(tokens)
    follows_a_miss[requests, places + 1] = (drawn != drafts).int()
    return tokens.masked_fill_(follows_a_miss.cumsum(1) > 0, _REJECTED)


def expand_batch_to_tokens(
    values: Tensor, ends: Tensor, tokens: int, replace_from: int = 0, replace_to: int = 0
) -> Tensor:
    counts = ends.diff(prepend=ends.new_zeros(1))
    return values.masked_fill(values == replace_from, replace_to).repeat_interleave(counts)
