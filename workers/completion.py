"""What an engine returns."""

from collections.abc import Iterator, Mapping
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

NO_IDS = np.empty(0, np.int32)


class Completion(NamedTuple):
    """Sampled tokens, and named columns with an entry for each. Every column reaches the `Batch`.

    The engines give `sampler_logprobs`, the `versions` of their weights and, if asked, `routes`.
    A column's last entry is always the last token's. So one that is longer than `ids`, as `routes` is,
    also covers the end of the context.
    """

    ids: np.ndarray = NO_IDS
    columns: Mapping[str, np.ndarray] = {}
    truncated: bool = False  # it has stopped at the request's `max_tokens`

    def extended(self, more: "Completion") -> "Completion":
        """This completion followed by `more`, whose entries hold where the two overlap."""
        if not len(self.ids):
            return more
        columns = {}
        for name, later in more.columns.items():
            earlier = self.columns.get(name, np.zeros_like(later, shape=(len(self.ids), *later.shape[1:])))
            overlap = len(later) - len(more.ids)
            columns[name] = np.concatenate([earlier[: max(len(earlier) - overlap, 0)], later])
        return Completion(np.concatenate([self.ids, more.ids]), columns, more.truncated)


class Completions:
    """The completions of one call of an engine, held in flat arrays, which Ray sends without a copy."""

    def __init__(
        self, ended: Mapping[int, Completion], version: int, steps: int = 0, seconds: float = 0
    ) -> None:
        """`ended` is by the samples' numbers, and `version` is that of the weights that sampled them."""
        self.numbers, self.version = list(ended), version
        self.steps, self.seconds = steps, seconds  # that the engine has spent on this call
        completions = list(ended.values())
        self._truncated = [each.truncated for each in completions]
        self._ids = _flat([each.ids for each in completions])
        names = completions[0].columns if completions else ()
        self._columns = {name: _flat([each.columns[name] for each in completions]) for name in names}

    def __iter__(self) -> Iterator[tuple[int, Completion]]:
        """Each sample's number and its completion."""
        ids, bounds = self._ids
        columns = {name: _parts(*flat) for name, flat in self._columns.items()}
        columns["versions"] = _parts(np.broadcast_to(np.int32(self.version), len(ids)), bounds)
        for at, (number, own) in enumerate(zip(self.numbers, _parts(ids, bounds), strict=True)):
            yield (
                number,
                Completion(own, {name: each[at] for name, each in columns.items()}, self._truncated[at]),
            )


def _flat(parts: list[np.ndarray]) -> tuple[np.ndarray, list[int]]:
    return np.concatenate(parts or [NO_IDS]), list(accumulate(map(len, parts), initial=0))


def _parts(flat: np.ndarray, bounds: list[int]) -> list[np.ndarray]:
    return [flat[start:stop] for start, stop in pairwise(bounds)]
