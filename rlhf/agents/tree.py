"""An episode's model calls as one tree of tokens, in which what they share stands once."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from models.images import ImageSpans, spans_within
from rlhf.data.prompts import Prompt
from rlhf.episode import Episode, Turn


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
        """How many of a turn's `context_identities` an earlier call has already, and the latest such call."""
        lengths = ((shared_length(context, tokens), index) for index, tokens in self._tokens.items())
        return max(lengths, default=(0, -1))

    def add(self, turn: Turn) -> None:
        new = turn.identities
        others = {index: old for index, old in self._tokens.items() if shared_length(old, new) < len(old)}
        self._tokens, self._calls = others | {self._calls: new}, self._calls + 1


def episode_of(
    prompt: Prompt, turns: Sequence[Turn], counts: Mapping[str, float] = {}, **fields: Any
) -> Episode:
    """The ended episode of these turns, with any further `fields` of an `Episode`.

    Contexts join the tree where they part from it. Sampled tokens never merge: each is a sample.
    """
    paths: list[np.ndarray] = []  # for each turn, where its tokens are in the tree
    ids, after, branches, size = [], [], Branches(), 0
    images: ImageSpans = ()
    for turn in turns:
        shared, owner = branches.shared_start(turn.context_identities)
        branches.add(turn)
        ids.append(new := turn.tokens[shared:])
        above = paths[owner][:shared] if shared else np.empty(0, int)
        paths.append(path := np.concatenate([above, np.arange(size, size + len(new))]))
        after.append(np.concatenate([[-1], path])[shared:-1])
        images += spans_within(turn.images, shared, to=size)
        size += len(new)
    mask, start = np.zeros(size, bool), len(turns[0].context)
    for turn, path in zip(turns, paths, strict=True):
        mask[path[len(turn.context) :]] = True
    ends = sorted((turn.number, int(path[-1]) - start) for turn, path in zip(turns, paths, strict=True))
    names = dict.fromkeys(name for turn in turns for name in turn.completion.columns)
    return Episode(
        prompt,
        has_ended=True,
        context=turns[0].context,
        ids=np.concatenate(ids)[start:].astype(np.int32),
        columns={name: _column(name, turns, paths, size) for name in names},
        mask=mask[start:],
        after=np.concatenate(after)[start:].astype(np.int32),
        images=images,
        turn_ends=[end for _, end in ends],
        counts={**counts, "turns": len(turns), "tokens_apart": sum(map(len, paths))},
        **fields,
    )


def _column(name: str, turns: Sequence[Turn], paths: Sequence[np.ndarray], size: int) -> np.ndarray:
    """The turns' entries at their places in the tree, and 0 elsewhere. It covers the context if one does."""
    having = [(x, path) for x, path in zip(turns, paths, strict=True) if name in x.completion.columns]
    like = having[0][0].completion.columns[name]
    column, start = np.zeros_like(like, shape=(size, *like.shape[1:])), len(turns[0].context)
    # The first turn that had a token as an input decides its entry. A turn's last token is no input of it.
    for turn, path in having:
        column[path[-1]] = turn.completion.columns[name][-1]
    for turn, path in reversed(having):
        own = turn.completion.columns[name]
        column[path[-len(own) : -1]] = own[:-1]
        start = 0 if len(own) > len(turn.sampled) else start
    return column[start:]
