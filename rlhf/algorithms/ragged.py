"""Arithmetic on a whole step's tokens, on the controller's CPU, in time and memory linear in their number.

At millions of tokens the cost lies in allocating, so these work in place or on pieces that fit the cache,
and use NumPy where torch would first build an index for every token. Its one thread also never waits for a
second, whose core a worker may have.
"""

from collections.abc import Iterable
from dataclasses import replace
from itertools import compress

import numpy as np
import torch
from torch import Tensor

from workers.batch import Batch

PIECE = 1 << 18


def zeros(length: int) -> Tensor:
    # Unlike torch, NumPy asks the system for huge pages, which makes the first write several times faster.
    return torch.from_numpy(np.zeros(length, np.float32))


def total(batch: Batch, values: Tensor) -> Tensor:
    """Per-token values added up for each response. No response may be empty."""
    starts = batch.response_lengths.cumsum(0) - batch.response_lengths
    return torch.from_numpy(np.add.reduceat(values.numpy(), starts.numpy()))


def spread(batch: Batch, values: Tensor) -> Tensor:
    """Per-response values repeated for each of the response's tokens."""
    return torch.from_numpy(np.repeat(values.numpy(), batch.response_lengths.numpy()))


def count(batch: Batch, mask: Tensor) -> Tensor:
    """How many of each response's tokens the mask keeps."""
    flat, stops = mask.numpy(), batch.response_lengths.cumsum(0).tolist()
    if flat.all():
        return batch.response_lengths
    counts = [np.count_nonzero(flat[start:stop]) for start, stop in zip([0, *stops], stops, strict=False)]
    return torch.tensor(counts, dtype=torch.long)


def compact(batch: Batch, mask: Tensor) -> Batch:
    """Only the tokens of the mask, and only the responses that have some. Prompts keep their numbers."""
    lengths = count(batch, mask)
    rows, keep = lengths > 0, mask.numpy()
    if rows.all() and keep.all():
        return batch
    return replace(
        batch,
        response_ids=torch.from_numpy(batch.response_ids.numpy()[keep]),
        response_lengths=lengths[rows],
        group=batch.group[rows],
        per_token={name: torch.from_numpy(column.numpy()[keep]) for name, column in batch.per_token.items()},
        per_response={name: column[rows] for name, column in batch.per_response.items()},
        episodes=tuple(compress(batch.episodes, rows.tolist())),
        prompt_images=(),  # the responses' tokens are no longer in their places
        response_images=(),
    )


def expand(values: Tensor, mask: Tensor) -> Tensor:
    """The values of a compacted batch back in their places, with zeros between."""
    if len(values) == len(mask):
        return values
    full = zeros(len(mask))
    full.numpy()[mask.numpy()] = values.numpy()
    return full


def discount_(batch: Batch, values: Tensor, factor: float) -> Tensor:
    """In place, from each response's end to its start: values[t] += factor * values[t + 1]."""
    stops = batch.response_lengths.cumsum(0).numpy()
    start = 0
    for ends in np.split(stops, np.flatnonzero(np.diff(stops // PIECE)) + 1):  # pieces of whole responses
        piece = values.numpy()[start : ends[-1]]
        factors = np.full_like(piece, factor)
        factors[ends - start - 1] = 0
        _scan(piece, factors)
        start = ends[-1]
    return values


def _scan(values: np.ndarray, factors: np.ndarray) -> None:
    # Folding each odd entry into the even one before it leaves the same recurrence at half the length.
    # A running total minus its value at each response's end would be shorter, but loses float32's digits.
    if len(values) < 2:
        return
    even, odd, pairs = values[::2], values[1::2], len(values) // 2
    even_factors, odd_factors = factors[::2].copy(), factors[1::2]
    even[:pairs] += even_factors[:pairs] * odd
    even_factors[:pairs] *= odd_factors
    _scan(even, even_factors)
    odd[: len(even) - 1] += odd_factors[: len(even) - 1] * even[1:]


def pieces(values: Tensor) -> list[np.ndarray]:
    """Views of the values, each of which fits the cache."""
    return [piece.numpy() for piece in values.split(PIECE)]


def moments(pieces: Iterable[np.ndarray]) -> tuple[float, float]:
    """The mean and the variance of these pieces' values together."""
    rows = []
    for piece in pieces:
        centred = piece - (mean := piece.mean())
        rows.append((len(piece), mean, np.square(centred, out=centred).sum()))
    sizes, means, squares = np.array(rows, np.float64).T
    mean = np.average(means, weights=sizes)
    return float(mean), float((squares.sum() + sizes @ (means - mean) ** 2) / sizes.sum())


def whiten_(values: Tensor, mask: Tensor) -> Tensor:
    """In place, to mean 0 and variance 1 over the mask. Values outside it must be 0, and stay so."""
    tokens = int(np.count_nonzero(mask.numpy()))
    # Summed in float64, so that equal values leave no rounding error for the scaling to blow up.
    mean = float(values.numpy().sum(dtype=np.float64)) / max(tokens, 1)
    squares = 0.0
    for piece, live in zip(pieces(values), pieces(mask), strict=True):
        piece -= mean
        piece *= live
        squares += float(np.square(piece).sum())
    return values.mul_((squares / max(tokens - 1, 1) + 1e-8) ** -0.5)
