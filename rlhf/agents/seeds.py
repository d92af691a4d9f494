"""The seeds of an episode's model calls."""

import hashlib
from itertools import count

import numpy as np

from rlhf.agents.tree import shared_length
from workers.completion import NO_IDS


class Seeds:
    """A seed follows from the call itself, so neither a tool's speed nor the order of calls changes it.

    It is `seed_of(episode_seed, context, stops, max_tokens)`, plus 1 for the first such call, 2 for the next.
    """

    def __init__(self, episode_seed: int) -> None:
        self.taken: set[int] = set()
        self._start = hashlib.sha256(f"({episode_seed!r}, [".encode())
        self._hashed, self._hash = NO_IDS, self._start.copy()  # the last context, which the next may extend

    def next_for(self, context: np.ndarray, stops: tuple[str, ...], max_tokens: int | None) -> int:
        """The first of this call's seeds that is not `taken`."""
        if shared_length(self._hashed, context) < len(self._hashed):
            self._hashed, self._hash = NO_IDS, self._start.copy()
        if new := context[len(self._hashed) :].tolist():
            self._hash.update((", " * bool(len(self._hashed)) + repr(new)[1:-1]).encode())
        self._hashed, whole = context, self._hash.copy()
        whole.update(f"], {stops!r}, {max_tokens!r})".encode())
        first = (int.from_bytes(whole.digest()[:8]) >> 2) + 1
        return next(seed for seed in count(first) if seed not in self.taken)
