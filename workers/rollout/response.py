"""A response that is sampled in segments, each under the weights of its time."""

import hashlib
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Self

import numpy as np

from workers.spec import Completion, Request, Sampling


@dataclass(frozen=True, slots=True)
class Response:
    """What has been sampled so far. Each array has an entry for every token."""

    ids: np.ndarray = field(default_factory=partial(np.empty, 0, np.int32))
    logprobs: np.ndarray = field(default_factory=partial(np.empty, 0, np.float32))  # the sampler's
    versions: np.ndarray = field(default_factory=partial(np.empty, 0, np.int32))  # of the weights
    has_ended: bool = False
    truncated: bool = False
    routes: np.ndarray | None = None  # as in a `Completion`

    def request(
        self,
        number: int,
        prompt: list[int],
        seed: int,
        sampling: Sampling,
        tokens: int,
        known_routes: int = 0,
    ) -> Request:
        """The request for at most so many more tokens. `seed` and `known_routes` are the first segment's."""
        sampled = len(self.ids)
        segment = replace(sampling, samples=1, max_tokens=min(tokens, sampling.max_tokens - sampled))
        # The first seed would bring back the noise that chose the first tokens, and so bias the rest.
        own_seed = seed_of(seed, sampled) if sampled else seed
        known = len(prompt) + sampled - 1 if sampled else known_routes
        return Request(number, prompt + self.ids.tolist(), own_seed, segment, sampled, known)

    def extended(self, segment: Completion, version: int, limit: int) -> Self:
        """With this segment at its end. `limit` is the most tokens that the whole response may have."""
        truncated = segment.truncated and len(self.ids) + len(segment.ids) >= limit
        return replace(
            self,
            ids=_joined(self.ids, segment.ids),
            logprobs=_joined(self.logprobs, segment.logprobs),
            versions=_joined(self.versions, np.broadcast_to(np.int32(version), len(segment.ids))),
            has_ended=truncated or not segment.truncated,
            truncated=truncated,
            routes=segment.routes if self.routes is None else np.concatenate([self.routes, segment.routes]),
        )


def seed_of(*parts: object) -> int:
    """62 bits, which leaves room to add a sample's number."""
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:8]) >> 2


def _joined(start: np.ndarray, rest: np.ndarray) -> np.ndarray:
    return np.concatenate([start, rest]) if len(start) else rest
