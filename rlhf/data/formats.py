"""One reader for each file format. Each yields a place in the file, such as `line 7`, and the row there."""

import json
import re
from collections.abc import Callable, Sequence
from itertools import chain
from pathlib import Path
from typing import TextIO

from models.errors import UserError
from rlhf.chat.plain import MAX_DEPTH, nested_deeper
from rlhf.data.columns import ArrowRow, Rows, without_repeats
from rlhf.data.opening import MAX_ROW_CHARACTERS, TOO_LONG, decoded, format_of, lines_of, opened, valid
from rlhf.data.tables import read_table

_CHUNK = 1 << 20
_ROWS_AT_ONCE, _BYTES_AT_ONCE = 1024, 16 << 20  # rows may hold images
_TOO_DEEP = f"the row is nested more than {MAX_DEPTH} levels deep"
_BETWEEN_ROWS = re.compile(r"[\s,\ufeff]*")


def read_arrow(path: Path, columns: Sequence[str]) -> Rows:
    """Parquet, Arrow's file format, which is Feather, or its stream format, which `datasets` writes."""
    import pyarrow.parquet

    with opened(path) as file:
        if format_of(path) == ".parquet":
            # Without a buffer size a whole row group, often the whole file, is read at once.
            table = pyarrow.parquet.ParquetFile(file, buffer_size=_CHUNK)
            groups = map(table.metadata.row_group, range(table.num_row_groups))
            batches = table.iter_batches(
                min((_at_once(x.num_rows, x.total_byte_size) for x in groups), default=1)
            )
        elif file.peek(6).startswith(b"ARROW1"):
            reader = pyarrow.ipc.open_file(file)
            batches = map(reader.get_batch, range(reader.num_record_batches))
        else:
            batches = pyarrow.ipc.open_stream(file)
        sized = ((each, _at_once(len(each), each.nbytes)) for each in batches)
        slices = (each.slice(at, size) for each, size in sized for at in range(0, len(each), size))
        rows = chain.from_iterable(each.to_pylist(maps_as_pydicts="strict") for each in slices)
        for number, row in enumerate(rows, 1):
            yield f"row {number}", ArrowRow(row)


def _at_once(rows: int, size: int) -> int:
    """How many to read at once of so many rows, which have so many bytes in all."""
    return min(_ROWS_AT_ONCE, 1 + _BYTES_AT_ONCE * rows // size) if rows and size else _ROWS_AT_ONCE


def read_text(path: Path, columns: Sequence[str]) -> Rows:
    for number, line in enumerate(lines_of(path), 1):
        if line.strip():
            yield f"line {number}", {columns[0]: line.rstrip()}


def read_json(path: Path, columns: Sequence[str]) -> Rows:
    """Objects one after another, or an array of them: either is found under either file ending."""
    with opened(path) as file, decoded(file) as stream:
        yield from _json_rows(stream, columns[0])


def _json_rows(stream: TextIO, column: str) -> Rows:
    """Each object with its first line, from a buffer that grows until it holds a row or is at the limit."""
    decoder = json.JSONDecoder(object_pairs_hook=without_repeats)
    text, at, line, ended = "", 0, 1, False
    bracket = "["  # of the array around the rows: the one that may come next
    while True:
        start = _BETWEEN_ROWS.match(text, at).end()  # type: ignore[union-attr]
        line, at = line + text.count("\n", at, start), start
        if at < len(text) and text[at] == bracket:
            at, bracket = at + 1, "]" if bracket == "[" else "["
            continue
        try:
            row, end = decoder.raw_decode(text, at)
        except json.JSONDecodeError as error:
            cut_off = error.pos > len(text) - 16 or error.msg.startswith("Unterminated")
            if ended and at == len(text) and bracket == "[":
                return
            if ended or not cut_off:
                fault = "the file ends too early" if error.pos == len(text) else error.msg
                seen = text[max(at, error.pos - 20) : error.pos + 20]
                raise UserError(f"line {line}: this row is not JSON: {fault}, near {seen!r}") from None
            held = len(text) - at
            if held == MAX_ROW_CHARACTERS:
                raise UserError(f"line {line}: {TOO_LONG}") from None
            more = stream.read(min(max(_CHUNK, held), MAX_ROW_CHARACTERS - held))
            text, at, ended = valid(text[at:] + more, line), 0, not more
            continue
        except RecursionError:
            raise UserError(f"line {line}: {_TOO_DEEP}") from None
        except ValueError as error:
            raise UserError(f"line {line}: {error}") from None
        if not isinstance(row, dict):
            raise UserError(f'line {line}: a row must be an object, such as {{"{column}": "..."}}')
        if text.count("[", at, end) + text.count("{", at, end) > MAX_DEPTH and nested_deeper(row, MAX_DEPTH):
            raise UserError(f"line {line}: {_TOO_DEEP}")
        yield f"line {line}", row
        line, at = line + text.count("\n", at, end), end


READERS: dict[str, Callable[[Path, Sequence[str]], Rows]] = {
    ".parquet": read_arrow,
    ".arrow": read_arrow,
    ".feather": read_arrow,
    ".jsonl": read_json,
    ".ndjson": read_json,
    ".json": read_json,
    ".csv": read_table,
    ".tsv": lambda path, columns: read_table(path, columns, "\t,;|"),
    ".txt": read_text,
}
