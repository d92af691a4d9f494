"""From the value of a key such as `data.train` to rows: files, folders, globs and hub data sets."""

import glob
import gzip
import re
import zlib
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from models.errors import UserError
from rlhf.data.columns import listed
from rlhf.data.formats import READERS, Rows

_HUB = re.compile(r"hf:([^/:]+/[^/:]+)(?:/([^:]+))?:(.+)")
_HUB_FORM = "hf:OWNER/NAME[/CONFIG]:SPLIT, as in hf:openai/gsm8k/main:train"
_SPLIT = re.compile(r"(?<![a-z])(train|test|val(?=id|(?![a-z]))|dev(?![a-z]))")


def read_rows(sources: str | list[str], key: str, column: str) -> Rows:
    """Every row, as plain Python values, after where it is: `train.csv, line 7`.

    `column` is one that the rows should have. It marks a table's header and names a text file's lines.
    """
    names = [sources] if isinstance(sources, str) else sources
    # Every name is resolved before any file is read, so that a mistake in the last shows at once.
    files = {name: _files(name, key) for name in names if not name.startswith("hf:")}
    for name in names:
        if name not in files:
            yield from _hub_rows(name, key)
        for path in files.get(name, ()):
            yield from _file_rows(path, key, column)


def _format(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz").removesuffix(".gzip")).suffix


def _files(name: str, key: str) -> list[Path]:
    path = Path(name).expanduser()
    try:
        if path.is_dir():
            return _folder_files(path, key)
        matches = [str(path)] if path.is_file() else glob.glob(str(path), recursive=True)  # noqa: PTH207
        files = sorted(each for each in map(Path, matches) if each.is_file())
        beside = [each.name for each in path.parent.iterdir()] if not files and path.parent.is_dir() else []
    except OSError as error:
        raise UserError(f"{key}: cannot read {name}: {error.strerror}") from None
    if not files:
        hint = f" A hub data set is written {_HUB_FORM}." if not path.suffix and name.count("/") == 1 else ""
        if near := get_close_matches(path.name, beside, 1):
            hint = f" Did you mean {path.parent / near[0]}?"
        raise UserError(f"{key}: there is no file {path.absolute()}.{hint}")
    for file in files:
        if _format(file) not in READERS:
            raise UserError(
                f"{key}: {file} is of no known format. The endings are {listed(READERS)}, and .gz"
            )
    return files


def _folder_files(folder: Path, key: str) -> list[Path]:
    inside = [path.relative_to(folder) for path in sorted(folder.rglob("*")) if path.is_file()]
    found = [
        path
        for path in inside
        if _format(path) in READERS
        and path.name not in ("state.json", "dataset_info.json", "dataset_infos.json", "dataset_dict.json")
        and not any(part.startswith((".", "_")) for part in path.parts)
    ]
    if not found:
        raise UserError(f"{key}: the folder {folder} holds no file ending in {listed(READERS)}")
    # Reading them all would train on a README, or on the test set.
    formats = {_format(path) for path in found}
    splits = {split for path in found for split in _SPLIT.findall(str(path).lower())}
    for kinds in formats, splits:
        if len(kinds) > 1:
            raise UserError(
                f"{key}: the folder {folder} mixes {' and '.join(sorted(kinds))} files "
                f"({listed(map(str, found))}). Name those to read, or give a glob"
            )
    return [folder / path for path in found]


def _file_rows(path: Path, key: str, column: str) -> Rows:
    name, empty = str(path), True
    try:
        with path.open("rb") as raw:
            file: Any = gzip.GzipFile(fileobj=raw) if raw.peek(2).startswith(b"\x1f\x8b") else raw
            for place, row in READERS[_format(path)](file, column):
                empty = False
                yield f"{name}, {place}", row
    except UserError as error:
        raise UserError(f"{key}: {path}, {error}") from None
    except (OSError, EOFError, ValueError, KeyError, NotImplementedError, zlib.error) as error:
        # Arrow's and the codecs' errors derive from these.
        raise UserError(f"{key}: cannot read {path} as {_format(path)[1:]}: {error}") from None
    if empty:
        raise UserError(f"{key}: {path} has no rows")


def _hub_rows(name: str, key: str) -> Rows:
    if not (match := _HUB.fullmatch(name)):
        raise UserError(f"{key}: {name} must have the form {_HUB_FORM}")
    import datasets

    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False  # a report to a host that the user did not name
    try:
        rows = datasets.load_dataset(match[1], match[2], split=match[3])
    except Exception as error:  # the hub's, the network's and each builder's errors share no base
        raise UserError(f"{key}: cannot load {name}: {error}") from None
    for number, row in enumerate(rows, 1):
        yield f"{name}, row {number}", row
