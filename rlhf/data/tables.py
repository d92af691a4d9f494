"""CSV and TSV files: where the header is, how cells are quoted, and the rows."""

import csv
import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path

from models.errors import UserError
from rlhf.data.columns import Rows, folded, without_repeats
from rlhf.data.opening import MAX_ROW_CHARACTERS, lines_of

_HEADER_WITHIN = 20  # lines
_DOUBLED_QUOTE = re.compile(r'(?:^|\t)"[^"\t]*""')


def read_table(path: Path, columns: Sequence[str], delimiters: str = ",;\t|") -> Rows:
    """Every cell stays text, since `007` and `1/2` are answers and not numbers.

    The first of `delimiters` is the one that the file's ending suggests.
    """
    csv.field_size_limit(MAX_ROW_CHARACTERS)
    lines = lines_of(path)
    head = list(islice(lines, _HEADER_WITHIN))
    if not head:
        return
    if head[0].startswith("```"):  # under a single column, the closing fence would pass for a row
        raise UserError("line 1: the table is inside a Markdown code fence; delete both lines of ```")
    top = _find_header(head, columns, delimiters)
    skipped, delimiter = top.index, top.delimiter
    as_typed = delimiter == delimiters[0] == "\t" and not _is_quoted_tsv(path, skipped)
    reader = csv.reader(
        chain(head[skipped:], lines),
        delimiter=delimiter,
        quoting=csv.QUOTE_NONE if as_typed else csv.QUOTE_MINIMAL,
        # Where the header has a space after each delimiter, so have the rows, and it is no part of a cell.
        skipinitialspace=f"{delimiter} " in head[skipped].rstrip(),
        strict=True,
    )
    line = skipped + 1
    try:
        header = [name.strip() for name in next(reader)]
        names = without_repeats([(name, None) for name in header if name])
        first = next((index for index, name in enumerate(header) if name), 0)
        width = max((index + 1 for index, name in enumerate(header) if name), default=0)
        # Files joined by `cat` repeat their header. Under a single name, the same word is a value.
        repeated = header if len(names) > 1 else None
        line = skipped + reader.line_num + 1
        for cells in reader:
            trimmed = [cell.strip() for cell in cells]
            if any(trimmed[first:]) and trimmed != repeated:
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


@dataclass(frozen=True)
class _Line:
    index: int
    delimiter: str
    cells: list[str]  # folded

    @staticmethod
    def of(lines: list[str], index: int, delimiter: str) -> "_Line":
        cells = next(csv.reader(lines[index : index + 1], delimiter=delimiter, skipinitialspace=True), [])
        return _Line(index, delimiter, [folded(cell) for cell in cells])

    @property
    def filled(self) -> int:
        return sum(map(bool, self.cells))

    @property
    def could_be_title(self) -> bool:
        return not any(self.cells[1:])


def _find_header(lines: list[str], columns: Sequence[str], delimiters: str) -> _Line:
    """The first line that names one of `columns`, unless the table has begun above it."""
    wanted = {folded(name) for column in columns for name in (column, column.partition(".")[0])}
    readings = [[_Line.of(lines, index, each) for each in delimiters] for index in range(len(lines))]
    naming = [
        max(fitting, key=lambda line: line.filled)
        for each in readings
        if (fitting := [line for line in each if wanted.intersection(line.cells)])
    ]
    if not naming:  # the first line with text is the best guess at a header to list in the error
        first = next((index for index, line in enumerate(lines) if line.strip()), 0)
        return max(readings[first], key=lambda line: line.filled)

    header, *later = naming
    if header.could_be_title and later and later[0].filled > 1:  # a title that is the column's name
        below = _Line.of(lines, later[0].index + 1, later[0].delimiter)
        between = lines[header.index + 1 : later[0].index]
        if len(below.cells) == len(later[0].cells) and not "".join(between).strip(f"{delimiters} \n"):
            header = later[0]
    while header.index:
        above = _Line.of(lines, header.index - 1, header.delimiter)
        is_name = len(header.cells) == 1 and lines[above.index].strip().isidentifier()
        is_title = above.could_be_title and not is_name
        if is_title or len(above.cells) != len(header.cells) or above.cells[0].startswith("#"):
            break
        header = above  # the name was a value, in a table that lacks the column
    return header


def _is_quoted_tsv(path: Path, skipped: int) -> bool:
    """Whether double quotes wrap cells, as in CSV. In plain TSV they are characters like any other.

    They do if the header is quoted, if the rows would not fit the header otherwise, or if the file is
    valid that way and has what only a CSV writer produces: a doubled quote, or a cell of several lines.
    """
    lines = islice(lines_of(path), skipped, None)
    header = next(lines)
    if header.startswith('"') or '\t"' in header:
        return True
    tabs, opens, doubled = header.rstrip().count("\t"), False, False
    for line in (line for line in lines if '"' in line):
        if not line.rstrip().count("\t") <= tabs <= line.count("\t"):
            return True
        opens = opens or line.startswith('"') or '\t"' in line
        doubled = doubled or bool(_DOUBLED_QUOTE.search(line))
    if not opens or (tabs and not doubled):
        return False
    reader = csv.reader(islice(lines_of(path), skipped, None), delimiter="\t", strict=True)
    try:
        records = sum(1 for _ in reader)
    except csv.Error:
        return False
    return doubled or records < reader.line_num
