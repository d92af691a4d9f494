"""M-RoPE, which gives each token three positions: a time, a row and a column."""

from collections.abc import Iterable, Sequence

import numpy as np

from models.images import ImageSpan
from models.vision.processor import ImageProcessor


def mrope_positions(
    processor: ImageProcessor,
    spans: Iterable[ImageSpan],
    lengths: Sequence[int],
    parents: Sequence[int] = (-1,),
) -> np.ndarray:
    """(tokens, 3) for runs of these lengths, each of which follows the token at its parent, or none at -1.

    Text has one position on all axes. An image that starts at p has (p, p + row, p + column), and the text
    after it goes on at p + its longer side. One sequence is one run.
    """
    steps, within = np.ones(sum(lengths), np.int64), np.zeros((sum(lengths), 3), np.int64)
    for span in spans:
        grid = processor.grid(span.image)
        within[span.start : span.stop, 1:] = np.indices(grid).reshape(2, -1).T
        steps[span.start : span.stop] = 0
        steps[span.stop - 1] = max(grid)
    following, start = np.empty_like(steps), 0  # the position of a token that follows each
    for length, parent in zip(lengths, parents, strict=True):
        run = slice(start, start := start + length)
        following[run] = steps[run].cumsum() + (following[parent] if parent >= 0 else 0)
    return (following - steps)[:, None] + within
