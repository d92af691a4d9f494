"""From the value of a key such as `data.train` to rows: files, folders, globs, URLs and hub data sets."""

import glob
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from copy import deepcopy
from functools import partial
from pathlib import Path
from typing import Any

from models.errors import UserError
from models.files import storage
from rlhf import console
from rlhf.config.data import Sources
from rlhf.config.python_object import PythonObject
from rlhf.data.columns import ArrowRow, Row, Rows, listed
from rlhf.data.formats import READERS
from rlhf.data.opening import format_of
from rlhf.data.sources import HUB_FORM, Selection, select_files
from rlhf.secrets import masked

_HUB = re.compile(r"hf:([^/:]+/[^/:]+)(?:/([^:]+))?:(.+)")


def read_rows(sources: Sources | None, key: str, *columns: str, quiet: bool = False) -> Rows:
    """Every row, as plain Python values, after where it is: `train.csv, line 7`.

    The rows should have one of `columns`. Any marks a table's header, and the first names a text file's
    lines. Unless `quiet`, it prints each file's count of rows, and the files that it leaves out.
    """
    return ((where, row) for where, row, _, _ in rows_with_origins(sources, key, *columns, quiet=quiet))


def rows_with_origins(
    sources: Sources | None, key: str, *columns: str, quiet: bool = False
) -> Iterator[tuple[str, Row, Path, int]]:
    """As `read_rows`, with the folder that each row's paths are relative to, and the index of its entry."""
    if sources is None:
        raise UserError(f"{key} is required")
    entries = [sources] if isinstance(sources, str) else sources
    names = [entry for entry in entries if isinstance(entry, str)]
    split = "val" if key == "data.val" else "train"
    copies = {name: storage.fetch(name, key) for name in names if storage.is_url(name)}
    shown = partial(_by_its_url, copies)
    try:
        # Every name is resolved before any file is read, so that a mistake in the last shows at once.
        parts: list[tuple[object, Rows, Path, int]] = []
        for index, entry in enumerate(entries):
            if isinstance(entry, PythonObject):
                parts.append((entry, _given_rows(entry, columns), Path(), index))
            elif entry.startswith("hf:") and entry not in copies:
                parts.append((entry, _hub_rows(entry), Path(), index))
            else:
                selection = select_files(str(copies.get(entry, entry.removeprefix("file://"))), split)
                parts += [
                    (shown(x), _file_rows(x, columns), x.parent, index)
                    for x, reason in selection.items()
                    if not reason
                ]
                if not quiet:
                    _show_left_out(key, selection, shown)
        for source, rows, folder, index in parts:
            count, prefix = 0, f"{source}, "
            for place, row in rows:
                count += 1
                yield prefix + place, row, folder, index
            if not count:
                raise UserError(f"{source} has no rows")
            if not quiet:
                console.say(f"{key}: read {count:,} row{'s' * (count != 1)} from {source}")
    except UserError as error:
        raise UserError(f"{key}: {shown(error)}") from None


def _by_its_url(copies: dict[str, Path], thing: object) -> str:
    """The text, with the URLs in place of their local copies."""
    text = str(thing)
    for url, copy in copies.items():
        url = masked(url.rstrip("/"))
        while glob.has_magic(str(copy)):
            url, copy = url.rpartition("/")[0], copy.parent
        text = text.replace(str(copy), url)
    return text


def _show_left_out(key: str, selection: Selection, shown: Callable[[Path], str]) -> None:
    names = defaultdict(list)
    for path in filter(selection.get, selection):
        names[path.parent, selection[path]].append(path.name)
    for (folder, reason), inside in names.items():
        console.say(f"{key}: not read in {shown(folder)} ({reason}): {listed(inside)}")


def _file_rows(path: Path, columns: tuple[str, ...]) -> Rows:
    try:
        yield from READERS[format_of(path)](path, columns)
    except UserError as error:
        raise UserError(f"{path}, {error}") from None
    except Exception as error:  # Arrow's and the codecs' errors share no base
        raise UserError(f"cannot read {path} as {format_of(path)[1:]}: {error}") from None


def _given_rows(given: PythonObject, columns: tuple[str, ...]) -> Rows:
    """In a list, a text or a conversation is a row with that as its first column."""
    for number, row in enumerate(_with_undecoded_images(given.value), 1):
        if isinstance(row, str | list):
            row = {columns[0]: row}
        if not isinstance(row, Mapping):
            raise UserError(f"{given}, row {number} must be a dict, not a {type(row).__name__}")
        yield f"row {number}", (ArrowRow if hasattr(given.value, "features") else dict)(row)


def _hub_rows(name: str) -> Rows:
    if not (match := _HUB.fullmatch(name)):
        raise UserError(f"{name} must have the form {HUB_FORM}")
    import datasets

    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False  # a report to a host that the user did not name
    try:
        rows = datasets.load_dataset(match[1], match[2], split=match[3])
    except Exception as error:  # the hub's, the network's and each builder's errors share no base
        raise UserError(f"cannot load {name}: {error}") from None
    for number, row in enumerate(_with_undecoded_images(rows), 1):
        yield f"row {number}", ArrowRow(row)


def _with_undecoded_images(rows: Any) -> Any:
    """A `Dataset` that gives each image's bytes or path. To decode one, it would fetch any URL.

    One with a transform stays as it is, since that expects pixels.
    """
    if "Image(" not in repr(getattr(rows, "features", None)) or getattr(rows, "format", {}).get("type"):
        return rows
    import datasets

    rows = deepcopy(rows)  # which shares its tables
    features = list(rows.info.features.values())
    for feature in features:
        if isinstance(feature, datasets.Image):
            feature.decode = False
        elif isinstance(feature, dict):
            features += feature.values()
        elif isinstance(feature, datasets.List | datasets.LargeList):
            features.append(feature.feature)
    return rows
