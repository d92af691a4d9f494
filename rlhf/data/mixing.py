"""Several sources as one endless stream, in which each has its share of any stretch."""

from collections.abc import Iterator, Sequence
from pathlib import PurePosixPath

from rlhf.config.data import Sources
from rlhf.secrets import masked


def interleaved(weights: Sequence[float], start: int) -> Iterator[tuple[int, int]]:
    """From this position on: the source that is drawn from, and how often it has been before.

    Draw k of a source is due at the time (k + 1/2) / weight, and draws come in the order of their times.
    """
    sources = range(len(weights))
    time = max(0, start - len(weights)) / sum(weights)  # by which fewer than `start` draws are due
    drawn = [int(time * weight) for weight in weights]
    while True:
        source = min(sources, key=lambda each: (drawn[each] + 0.5) / weights[each])
        if sum(drawn) >= start:
            yield source, drawn[source]
        drawn[source] += 1


def source_names(sources: Sources) -> list[str]:
    """For rows without a `data_source`: each entry's file name without its endings, if those all differ."""
    entries = [sources] if isinstance(sources, str) else sources
    names = [PurePosixPath(str(entry).partition("?")[0]).name.partition(".")[0] for entry in entries]
    return names if all(names) and len(set(names)) == len(names) else list(masked(list(map(str, entries))))
