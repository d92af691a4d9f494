"""What sequences have in common. Processes without torch need it too."""

from collections.abc import Sequence
from itertools import compress
from operator import ne
from typing import Any


def common_length(rows: Sequence[Sequence[Any]]) -> int:
    """The length of the start that all the rows share."""
    first, *others = rows
    length = min(map(len, rows))
    for row in others:
        length = next(compress(range(length), map(ne, first, row)), length)
    return length
