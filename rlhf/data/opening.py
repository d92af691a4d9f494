"""Opening a data file: through its compression, and as text with errors that name the line."""

import bz2
import gzip
import io
import json
import lzma
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, TextIO

from models.errors import UserError

ENDINGS = (".gz", ".gzip", ".zst", ".zstd", ".bz2", ".xz", ".lz4")
MAX_ROW_CHARACTERS = 32_000_000
TOO_LONG = f"the row has more than {MAX_ROW_CHARACTERS:,} characters"
_UNDECODED = re.compile("[\udc80-\udcff]")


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
    """The first bytes say whether the file is compressed, whatever its name says."""
    with path.open("rb") as raw:
        opener = next((each for start, each in _OPENERS.items() if re.match(start, raw.peek(10))), None)
        yield opener(raw) if opener else raw


def without_compression(name: str) -> str:
    """`a.jsonl` for `a.jsonl.gz`."""
    return name.rpartition(".")[0] if name.lower().endswith(ENDINGS) else name


def format_of(path: Path) -> str:
    """The ending that chooses the reader: `.jsonl` for `a.JSONL.gz`."""
    return Path(without_compression(path.name)).suffix.lower()


def decoded(file: io.BufferedReader) -> TextIO:
    # Bad bytes are let through, for `valid` to name their line.
    return io.TextIOWrapper(file, json.detect_encoding(file.peek(4)[:4]), errors="surrogateescape")


def valid(text: str, line: int) -> str:
    """The text, which begins on this line, if all of its bytes were decoded."""
    if not text.isascii() and (bad := _UNDECODED.search(text)):
        line += text.count("\n", 0, bad.start())
        raise UserError(f"line {line}: the text is not UTF-8; save the file as UTF-8")
    return text


def lines_of(path: Path) -> Iterator[str]:
    with opened(path) as file, decoded(file) as stream:
        for number, line in enumerate(iter(lambda: stream.readline(MAX_ROW_CHARACTERS + 2), ""), 1):
            if len(line) > MAX_ROW_CHARACTERS + 1:
                raise UserError(f"line {number}: {TOO_LONG}")
            yield valid(line, number).removeprefix("\ufeff")  # files joined by `cat` have a mark each
