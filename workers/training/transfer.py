"""A batch's way to the trainers and back, with one copy on either side. Ray sends arrays as plain buffers."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch

from workers.batch import Batch, Columns, spans


@dataclass(frozen=True)
class Share:
    """Some rows of a batch. It unpickles as `batch.select(rows)`, which the controller never builds."""

    batch: Batch
    rows: list[int]

    def __reduce__(self) -> tuple[Any, ...]:
        batch = replace(self.batch, episodes=())
        token_spans = spans(batch.response_lengths, torch.tensor(self.rows, dtype=torch.long))

        def views_of(column: torch.Tensor) -> list[np.ndarray]:
            array = column.numpy()
            return [array[span] for span in token_spans]

        without_tokens = replace(batch, response_ids=batch.response_ids[:0], per_token={}).select(self.rows)
        column_views = {name: views_of(column) for name, column in batch.per_token.items()}
        return _assembled, (without_tokens, views_of(batch.response_ids), column_views)


def _assembled(without_tokens: Batch, ids: list[np.ndarray], columns: dict[str, list[np.ndarray]]) -> Batch:
    per_token = {name: _joined(views) for name, views in columns.items()}
    return replace(without_tokens, response_ids=_joined(ids), per_token=per_token)


class RaggedColumn(NamedTuple):
    values: np.ndarray
    lengths: np.ndarray  # how many of the values each response has

    def by_response(self) -> list[np.ndarray]:
        stops = self.lengths.cumsum().tolist()
        return [self.values[start:stop] for start, stop in zip([0, *stops], stops, strict=False)]


def ragged_columns(batch: Batch, only: Collection[str] = ()) -> dict[str, RaggedColumn]:
    """A rank's answer: all of the batch's columns, or those named."""
    lengths = batch.response_lengths.numpy()
    return {
        name: RaggedColumn(column.numpy(), lengths if name in batch.per_token else np.ones_like(lengths))
        for name, column in (batch.per_token | batch.per_response).items()
        if not only or name in only
    }


def in_row_order(answers: Iterable[tuple[Sequence[int], dict[str, RaggedColumn]]]) -> Columns:
    """The whole batch's columns, from each rank's rows and its answer for them."""
    values_by_row: dict[str, dict[int, np.ndarray]] = defaultdict(dict)
    for rows, columns in answers:
        for name, column in columns.items():
            values_by_row[name].update(zip(rows, column.by_response(), strict=True))
    return {
        name: _joined([by_row[row] for row in range(len(by_row))]) for name, by_row in values_by_row.items()
    }


def _joined(arrays: list[np.ndarray]) -> torch.Tensor:
    return torch.from_numpy(np.concatenate(arrays))
