"""An episode's model calls as one tree of tokens, in which what they share stands once."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from workers.batch import common_length


class Turn(NamedTuple):
    """One model call."""

    context: list[int]
    sampled: list[int]
    logprobs: np.ndarray
    routes: np.ndarray | None = None  # of the tokens before its last, as far back as no earlier call has them


@dataclass(frozen=True)
class Tree:
    """Each array has an entry for every token. The first call's context comes first."""

    ids: np.ndarray
    mask: np.ndarray  # whether the policy sampled it
    after: np.ndarray  # the index of the token that it follows, or -1
    logprobs: np.ndarray  # the sampler's, and 0 where nothing was sampled
    prompt_length: int  # of the first call's context
    routes: np.ndarray | None = None  # those of a token that nothing follows have no meaning


def shared_start(context: list[int], earlier: Sequence[Turn]) -> tuple[int, int]:
    """How many of the context's tokens an earlier call has already, and the latest such call."""
    lengths = (common_length([context, turn.context + turn.sampled]) for turn in earlier)
    return max(((length, index) for index, length in enumerate(lengths)), default=(0, -1))


def tree_of(turns: Sequence[Turn]) -> Tree:
    """Contexts join the tree where they part from it. Sampled tokens never merge: each is a sample."""
    ids: list[int] = []
    after, sampled_at = [], []
    paths: list[np.ndarray] = []  # for each call, where its tokens are in the tree
    for index, turn in enumerate(turns):
        shared, owner = shared_start(turn.context, turns[:index])
        new = turn.context[shared:] + turn.sampled
        above = paths[owner][:shared] if shared else np.empty(0, int)
        paths.append(path := np.concatenate([above, np.arange(len(ids), len(ids) + len(new))]))
        after.append(np.concatenate([[-1], path])[shared:-1])
        sampled_at.append(path[len(turn.context) :])
        ids += new
    mask, logprobs = np.zeros(len(ids), bool), np.zeros(len(ids), np.float32)
    mask[np.concatenate(sampled_at)] = True
    logprobs[mask] = np.concatenate([turn.logprobs for turn in turns])
    columns = np.array(ids, np.int32), mask, np.concatenate(after).astype(np.int32), logprobs
    return Tree(*columns, len(turns[0].context), _routes(turns, paths, len(ids)))


def _routes(turns: Sequence[Turn], paths: list[np.ndarray], tokens: int) -> np.ndarray | None:
    """Each token's experts, from the first call that had it as an input."""
    known = [(turn.routes, path) for turn, path in zip(turns, paths, strict=True) if turn.routes is not None]
    if not known:
        return None
    routes = np.zeros_like(known[0][0], shape=(tokens, *known[0][0].shape[1:]))
    for own, path in reversed(known):
        routes[path[-1 - len(own) : -1]] = own
    return routes
