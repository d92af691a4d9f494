"""One reader for each file format. Each yields a place in the file, such as `line 7`, and the row there."""

import csv
import io
import json
import re
from collections.abc import Callable, Iterator
from itertools import chain, islice
from typing import Any, TextIO

from models.errors import UserError
from rlhf.data.columns import Row, folded

type Rows = Iterator[tuple[str, Row]]

MAX_ROW_CHARACTERS = 32_000_000
MAX_DEPTH = 100
_CHUNK = 1 << 20
_HEADER_WITHIN = 20  # lines
_TOO_LONG = f"the row has more than {MAX_ROW_CHARACTERS:,} characters"
_TOO_DEEP = f"the row is nested more than {MAX_DEPTH} levels deep"
_BETWEEN_ROWS = re.compile(r"[\s,\ufeff]*")
_UNDECODED = re.compile("[\udc80-\udcff]")


def read_parquet(file: io.BufferedReader, column: str) -> Rows:
    import pyarrow.parquet

    # Without a buffer size a whole row group, often the whole file, is read at once.
    return _arrow_rows(pyarrow.parquet.ParquetFile(file, buffer_size=_CHUNK).iter_batches(1024))


def read_arrow(file: io.BufferedReader, column: str) -> Rows:
    import pyarrow

    return _arrow_rows(pyarrow.ipc.open_stream(file))


def _arrow_rows(batches: Any) -> Rows:
    rows = chain.from_iterable(batch.to_pylist(maps_as_pydicts="strict") for batch in batches)
    return ((f"row {number}", row) for number, row in enumerate(rows, 1))


def read_text(file: io.BufferedReader, column: str) -> Rows:
    for number, line in enumerate(_lines(file), 1):
        if line.strip():
            yield f"line {number}", {column: line.rstrip()}


def read_json(file: io.BufferedReader, column: str) -> Rows:
    """Objects one after another, or an array of them: either is found under either file ending."""
    stream = _decoded(file)
    decoder = json.JSONDecoder(object_pairs_hook=_without_repeats)
    text, at, line, ended = "", 0, 1, False
    bracket = "["  # the one that may come next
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
            if len(text) - at > MAX_ROW_CHARACTERS:
                raise UserError(f"line {line}: {_TOO_LONG}") from None
            more = stream.read(max(_CHUNK, len(text) - at))
            text, at, ended = _valid(text[at:] + more, line), 0, not more
            continue
        except RecursionError:
            raise UserError(f"line {line}: {_TOO_DEEP}") from None
        except ValueError as error:
            raise UserError(f"line {line}: {error}") from None
        if not isinstance(row, dict):
            raise UserError(f'line {line}: a row must be an object, such as {{"{column}": "..."}}')
        if end - at > MAX_ROW_CHARACTERS:
            raise UserError(f"line {line}: {_TOO_LONG}")
        if text.count("[", at, end) + text.count("{", at, end) > MAX_DEPTH and _too_deep(row):
            raise UserError(f"line {line}: {_TOO_DEEP}")
        yield f"line {line}", row
        line, at = line + text.count("\n", at, end), end


def _without_repeats(pairs: list[tuple[str, Any]]) -> Row:
    row = dict(pairs)
    if len(row) < len(pairs):
        last = {name: index for index, (name, _) in enumerate(pairs)}
        repeated = next(name for index, (name, _) in enumerate(pairs) if last[name] != index)
        raise ValueError(f"the name {repeated!r} appears twice; remove one")
    return row


def _too_deep(row: Row) -> bool:
    level: list[Any] = [row]
    for _ in range(MAX_DEPTH):
        inner = chain.from_iterable(each.values() if isinstance(each, dict) else each for each in level)
        level = [each for each in inner if isinstance(each, dict | list)]
    return bool(level)


def read_table(file: io.BufferedReader, column: str, delimiters: str = ",;\t|") -> Rows:
    """Every cell stays text, since `007` and `1/2` are answers and not numbers."""
    csv.field_size_limit(MAX_ROW_CHARACTERS)
    lines = _lines(file)
    head = list(islice(lines, _HEADER_WITHIN))
    if not head:
        return
    skipped, delimiter = _find_header(head, column, delimiters)
    # Where the header has a space after each delimiter, so have the rows, and it is no part of a cell.
    spaced = f"{delimiter} " in head[skipped].rstrip()
    reader = csv.reader(
        chain(head[skipped:], lines), delimiter=delimiter, skipinitialspace=spaced, strict=True
    )
    line = skipped + 1
    try:
        header = [name.strip() for name in next(reader)]
        _without_repeats([(name, None) for name in header if name])
        first = next((index for index, name in enumerate(header) if name), 0)
        width = max((index + 1 for index, name in enumerate(header) if name), default=0)
        line = skipped + reader.line_num + 1
        for cells in reader:
            trimmed = [cell.strip() for cell in cells]
            if any(trimmed[first:]) and trimmed != header:
                if len(cells) < width or any(trimmed[width:]):
                    raise ValueError(
                        f"the row has {len(cells)} cells where the header has {width}; "
                        f"a cell that holds {delimiter!r} or a line break needs double quotes around it"
                    )
                yield f"line {line}", {name: cell for name, cell in zip(header, cells, strict=False) if name}
            line = skipped + reader.line_num + 1
    except csv.Error as error:
        raise UserError(f"line {line}: {error}; check the row's double quotes") from None
    except ValueError as error:
        raise UserError(f"line {line}: {error}") from None


def _find_header(lines: list[str], column: str, delimiters: str) -> tuple[int, str]:
    """The line and delimiter that give the most names, preferably with `column` among them."""

    def merit(choice: tuple[int, str]) -> tuple[bool, int]:
        cells = next(csv.reader([lines[choice[0]]], delimiter=choice[1], skipinitialspace=True), [])
        names = [folded(cell) for cell in cells if cell.strip()]
        # Without the column, the first line with text is the best guess at a header to list in the error.
        return folded(column) in names, len(names) if folded(column) in names or choice[0] == first else 0

    first = next((index for index, line in enumerate(lines) if line.strip()), 0)
    return max(((index, each) for index in range(len(lines)) for each in delimiters), key=merit)


def _decoded(file: io.BufferedReader) -> TextIO:
    # Bad bytes are let through, for _valid to name their line.
    return io.TextIOWrapper(file, json.detect_encoding(file.peek(4)[:4]), errors="surrogateescape")


def _valid(text: str, line: int) -> str:
    if not text.isascii() and (bad := _UNDECODED.search(text)):
        line += text.count("\n", 0, bad.start())
        raise UserError(f"line {line}: the text is not UTF-8; save the file as UTF-8")
    return text


def _lines(file: io.BufferedReader) -> Iterator[str]:
    stream = _decoded(file)
    for number, line in enumerate(iter(lambda: stream.readline(MAX_ROW_CHARACTERS + 2), ""), 1):
        if len(line) > MAX_ROW_CHARACTERS + 1:
            raise UserError(f"line {number}: {_TOO_LONG}")
        yield _valid(line, number).removeprefix("\ufeff")  # files joined by `cat` have a mark each


READERS: dict[str, Callable[[io.BufferedReader, str], Rows]] = {
    ".parquet": read_parquet,
    ".arrow": read_arrow,
    ".jsonl": read_json,
    ".ndjson": read_json,
    ".json": read_json,
    ".csv": read_table,
    ".tsv": lambda file, column: read_table(file, column, "\t,;|"),
    ".txt": read_text,
}
