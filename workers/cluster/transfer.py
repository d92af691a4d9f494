"""A batch's way through Ray, with one copy on either side. Ray moves arrays as plain buffers."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from workers.batch import Batch, Columns, spans

type Answer = dict[str, tuple[np.ndarray, np.ndarray]]  # each column, and how many entries each response has


@dataclass(frozen=True)
class Share:
    """Arrives as `batch.select(rows)`, though the controller never builds that."""

    batch: Batch
    rows: list[int]

    def __reduce__(self) -> tuple[Any, ...]:
        batch = self.batch
        own = spans(batch.response_lengths, torch.tensor(self.rows, dtype=torch.long))
        flat = [batch.response_ids, *batch.per_token.values()]
        pieces = [[array[span] for span in own] for array in map(torch.Tensor.numpy, flat)]
        outline = replace(batch, response_ids=batch.response_ids[:0], per_token={}).select(self.rows)
        return _assembled, (outline, list(batch.per_token), pieces)


def _assembled(outline: Batch, names: list[str], pieces: list[list[np.ndarray]]) -> Batch:
    ids, *columns = (torch.from_numpy(np.concatenate(each)) for each in pieces)
    return replace(outline, response_ids=ids, per_token=dict(zip(names, columns, strict=True)))


def answer(batch: Batch, only: str | None = None) -> Answer:
    """On a worker: the batch's columns, or one of them."""
    lengths = batch.response_lengths.numpy()
    return {
        name: (column.numpy(), lengths if name in batch.per_token else np.ones_like(lengths))
        for name, column in (batch.per_token | batch.per_response).items()
        if only in (None, name)
    }


def in_order(answers: Iterable[tuple[Sequence[int], Answer]]) -> Columns:
    """Whole columns, from each answer and the rows that it is for."""
    pieces: dict[str, dict[int, np.ndarray]] = defaultdict(dict)
    for rows, columns in answers:
        for name, (flat, lengths) in columns.items():
            stops = lengths.cumsum()
            own = map(flat.__getitem__, map(slice, (stops - lengths).tolist(), stops.tolist()))
            pieces[name].update(zip(rows, own, strict=True))
    return {
        name: torch.from_numpy(np.concatenate([own[row] for row in range(len(own))]))
        for name, own in pieces.items()
    }
