"""How a dimension is divided among ranks. Nothing has to divide evenly."""

from dataclasses import dataclass, replace
from itertools import accumulate


@dataclass(frozen=True)
class Span:
    """One rank's part of a dimension of length `whole`."""

    start: int
    stop: int
    whole: int
    owner: bool = True  # of the ranks that hold this very part, exactly one owns it
    partial: bool = (
        False  # somewhere on this dimension ranks share a part, and each sees some of its gradient
    )

    def __len__(self) -> int:
        return self.stop - self.start

    def __mul__(self, width: int) -> "Span":
        return Span(self.start * width, self.stop * width, self.whole * width, self.owner, self.partial)


def split(whole: int, parts: int) -> list[Span]:
    """Nearly equal parts, the larger ones first."""
    size, extra = divmod(whole, parts)
    edges = [index * size + min(index, extra) for index in range(parts + 1)]
    return [Span(edges[index], edges[index + 1], whole) for index in range(parts)]


def stacked(*spans: Span) -> list[Span]:
    """The same parts, once their dimensions are laid end to end in one tensor."""
    *offsets, whole = accumulate((span.whole for span in spans), initial=0)
    return [
        replace(span, start=offset + span.start, stop=offset + span.stop, whole=whole)
        for span, offset in zip(spans, offsets, strict=True)
    ]


def split_heads(heads: int, kv_heads: int, parts: int) -> list[tuple[Span, Span]]:
    """Query heads and key-value heads for each of at most `heads` ranks.

    A rank gets whole groups, or some queries of one group with a copy of its key-value head, so that
    its own attention is again plain grouped-query attention.
    """
    per_group = heads // kv_heads
    if parts <= kv_heads:
        return [(groups * per_group, groups) for groups in split(kv_heads, parts)]
    return [
        (
            Span(group * per_group + queries.start, group * per_group + queries.stop, heads),
            Span(group, group + 1, kv_heads, owner=queries.start == 0, partial=True),
        )
        for group, ranks in enumerate(split(parts, kv_heads))
        for queries in split(per_group, len(ranks))
    ]
