"""Dividing tensors into buckets of bounded size."""

from collections.abc import Iterator


def names_by_bucket(sizes: dict[str, int], capacity: int) -> Iterator[list[str]]:
    """The names in order, in runs whose sizes add up to at most `capacity`. A larger one stands alone."""
    names: list[str] = []
    used = 0
    for name, size in sizes.items():
        if names and used + size > capacity:
            yield names
            names, used = [], 0
        names.append(name)
        used += size
    if names:
        yield names
