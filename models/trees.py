"""Responses that are trees of tokens, as an agent's episodes are."""

from bisect import bisect_right
from collections.abc import Iterator

import numpy as np


def runs_of(
    prompt_length: int, length: int, after: np.ndarray | None
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Each unbranched run of a response: its ancestors and its own tokens, counted over prompt and response.

    `after` has the index of the token that each one follows, or -1. By default that is the one before.
    """
    indices = np.arange(prompt_length + length)
    if after is None or not length:
        yield indices[:prompt_length], indices[prompt_length:]
        return
    jumps = np.flatnonzero(after[1:] != indices[prompt_length:-1]) + 1
    starts, parents = [0], [-1]
    for own in np.split(indices[prompt_length:], jumps):
        parent = after[own[0] - prompt_length]
        if not -1 <= parent < own[0]:
            raise ValueError(f"`after` says that token {own[0]} follows {parent}, which is no earlier token")
        starts.append(own[0])
        parents.append(parent)
        spans = [indices[:0]]
        while parent >= 0:
            run = bisect_right(starts, parent) - 1
            spans.append(indices[starts[run] : parent + 1])
            parent = parents[run]
        yield np.concatenate(spans[::-1]), own
