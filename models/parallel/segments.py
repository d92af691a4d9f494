"""The trees in a pack, as unbranched runs of rows."""

from bisect import bisect_right
from collections.abc import Callable, Hashable, Sequence
from itertools import accumulate
from typing import Any


class Segments:
    """Runs of consecutive rows. A token sees its ancestors: those before it in its run, and the run's.

    A prompt of 3 tokens with two responses of 2 has the lengths [3, 2, 2] and the parents [-1, 2, 2].
    """

    def __init__(self, lengths: list[int], parents: list[int], blocks: Sequence[range] = ()) -> None:
        self.lengths = lengths
        self.parents = parents  # the row that each segment's first token follows, or -1
        self.blocks = blocks  # rows of one segment that also see each other, as those of Gemma's images
        *self.starts, self.rows = accumulate(lengths, initial=0)
        self._plans: dict[Hashable, Any] = {}

    def path(self, segment: int, ancestors: int) -> list[range]:
        """The rows of up to so many of a segment's nearest ancestors, in order, and then its own."""
        spans = [range(self.starts[segment], self.starts[segment] + self.lengths[segment])]
        while ancestors and (row := self.parents[segment]) >= 0:
            segment = bisect_right(self.starts, row) - 1
            spans.append(range(self.starts[segment], row + 1)[-ancestors:])
            ancestors -= len(spans[-1])
        return spans[::-1]

    def planned[Plan](self, plan: Callable[..., Plan], *arguments: Hashable) -> Plan:
        """`plan(self, *arguments)`, made once for all layers and passes."""
        if (plan, arguments) not in self._plans:
            self._plans[plan, arguments] = plan(self, *arguments)
        return self._plans[plan, arguments]
