"""From the bytes of a text file to its lines, with errors that name the line."""

import io
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

from models.errors import UserError
from rlhf.data.compression import opened

MAX_ROW_CHARACTERS = 32_000_000
TOO_LONG = f"the row has more than {MAX_ROW_CHARACTERS:,} characters"
_UNDECODED = re.compile("[\udc80-\udcff]")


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
