"""An episode's model calls as one tree of tokens, in which what they share stands once."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np


class Turn(NamedTuple):
    """One model call."""

    context: np.ndarray
    sampled: np.ndarray
    logprobs: np.ndarray
    routes: np.ndarray | None = None  # of the tokens before its last, as far back as no earlier call has them

    @property
    def tokens(self) -> np.ndarray:
        return np.concatenate([self.context, self.sampled])


@dataclass(frozen=True)
class Tree:
    """Each array has an entry for every token. The first call's context comes first."""

    ids: np.ndarray
    mask: np.ndarray  # whether the policy sampled it
    after: np.ndarray  # the index of the token that it follows, or -1
    logprobs: np.ndarray  # the sampler's, and 0 where nothing was sampled
    prompt_length: int  # of the first call's context
    routes: np.ndarray | None = None  # those of a token that nothing follows have no meaning


def shared_length(one: np.ndarray, other: np.ndarray) -> int:
    """The length of the start that two sequences of tokens share."""
    length = min(len(one), len(other))
    differs = np.not_equal(one[:length], other[:length])
    return int(differs.argmax()) if differs.any() else length


class Branches:
    """The calls that no later one extends. An agent that appends has one, however many calls it makes."""

    def __init__(self) -> None:
        self._tokens: dict[int, np.ndarray] = {}  # by the call's index
        self._calls = 0

    def __len__(self) -> int:
        return len(self._tokens)

    def shared_start(self, context: np.ndarray) -> tuple[int, int]:
        """How many of the context's tokens an earlier call has already, and the latest such call."""
        lengths = ((shared_length(context, tokens), index) for index, tokens in self._tokens.items())
        return max(lengths, default=(0, -1))

    def add(self, turn: Turn) -> None:
        new = turn.tokens
        others = {index: old for index, old in self._tokens.items() if shared_length(old, new) < len(old)}
        self._tokens, self._calls = others | {self._calls: new}, self._calls + 1


def tree_of(turns: Sequence[Turn]) -> Tree:
    """Contexts join the tree where they part from it. Sampled tokens never merge: each is a sample."""
    ids: list[int] = []
    after, sampled_at = [], []
    paths: list[np.ndarray] = []  # for each call, where its tokens are in the tree
    branches = Branches()
    for turn in turns:
        shared, owner = branches.shared_start(turn.context)
        branches.add(turn)
        new = turn.tokens[shared:].tolist()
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
