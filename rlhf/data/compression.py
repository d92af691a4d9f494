"""Opening a file that may be compressed. Its first bytes decide, whatever its name says."""

import bz2
import gzip
import io
import lzma
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

ENDINGS = (".gz", ".gzip", ".zst", ".zstd", ".bz2", ".xz", ".lz4")


def _by_arrow(codec: str, raw: io.BufferedReader) -> Any:
    import pyarrow

    return io.BufferedReader(pyarrow.CompressedInputStream(raw, codec))


_OPENERS: dict[bytes, Callable[[io.BufferedReader], Any]] = {  # by a pattern for the first bytes
    rb"\x1f\x8b": gzip.open,
    rb"BZh[1-9]1AY&SY": bz2.open,
    rb"\xfd7zXZ\x00": lzma.open,
    rb"\x28\xb5\x2f\xfd|\x50\x2a\x4d\x18": partial(_by_arrow, "zstd"),
    rb"\x04\x22\x4d\x18": partial(_by_arrow, "lz4"),
}


@contextmanager
def opened(path: Path) -> Iterator[io.BufferedReader]:
    with path.open("rb") as raw:
        opener = next((each for start, each in _OPENERS.items() if re.match(start, raw.peek(10))), None)
        yield opener(raw) if opener else raw


def without_compression(name: str) -> str:
    """`a.jsonl` for `a.jsonl.gz`."""
    return name.rpartition(".")[0] if name.lower().endswith(ENDINGS) else name
