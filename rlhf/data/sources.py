"""Which files a name such as `data.train` stands for: one file, a glob's matches, or a folder's data."""

import glob
import json
import re
from collections import defaultdict
from difflib import get_close_matches
from pathlib import Path

from models.errors import UserError
from rlhf import console
from rlhf.data.columns import listed
from rlhf.data.formats import READERS
from rlhf.data.opening import ENDINGS, format_of, without_compression

HUB_FORM = "hf:OWNER/NAME[/CONFIG]:SPLIT, as in hf:openai/gsm8k/main:train"

_SPLIT_WORDS = {
    "train": "train[a-z]*",
    "validation": "(val|dev)(set|data)?|(valid|eval)[a-z]*",
    "test": "test[a-z]*|h[eo]ld[-_]?out",
}
_SPLITS_FOR = {"train": ("train",), "val": ("validation", "test")}  # the first that exists is read
_DESCRIPTIONS = ("state.json", "dataset_info.json", "dataset_infos.json", "dataset_dict.json")
_SHARD = re.compile(r"(?P<series>.*)-(?P<index>\d+)-of-(?P<count>\d+)\b")
_CACHE = re.compile(r"cache-.*\.arrow")
_LEFTOVER = "no part of the saved data set"

type Selection = dict[Path, str]  # all that was found, each with the reason if it is left out


def select_files(name: str, split: str) -> Selection:
    """The files for `name`. `split` is `train` or `val`, and chooses among a folder's splits."""
    path = Path(name).expanduser()
    try:
        if path.is_dir():
            return _from_folder(path, split)
        selection = {path: ""} if path.is_file() else _from_glob(str(path))
        if all(selection.values()):
            raise UserError(f"there is no file {path.absolute()}.{_hint(name, path)}")
    except OSError as error:
        raise UserError(f"cannot read {error.filename or name}: {error.strerror}") from None
    for file, reason in selection.items():
        if not reason and format_of(file) not in READERS:
            raise UserError(
                f"{file} is of no known format. The endings are {listed(READERS)}, "
                f"each also followed by {listed(ENDINGS)}"
            )
    return selection


def _hint(name: str, path: Path) -> str:
    beside = [each.name for each in path.parent.iterdir()] if path.parent.is_dir() else []
    if near := get_close_matches(path.name, beside, 1):
        return f" Did you mean {path.parent / near[0]}?"
    return f" A hub data set is written {HUB_FORM}." if not path.suffix and name.count("/") == 1 else ""


def _from_glob(pattern: str) -> Selection:
    paths = sorted(map(Path, glob.glob(pattern, recursive=True)))  # noqa: PTH207
    # Under `**` a folder's files are matches too.
    found = (path for path in paths if "**" not in pattern or not path.is_dir())
    return {path: "a folder" if path.is_dir() else _LEFTOVER * _is_leftover(path) for path in found}


def _is_leftover(path: Path) -> bool:
    shards = _saved_shards(path.parent) if path.suffix == ".arrow" else None
    return bool(_CACHE.fullmatch(path.name)) if shards is None else path not in shards


def _from_folder(folder: Path, split: str) -> Selection:
    selection = _walked(folder, split, set())
    found = [path.relative_to(folder) for path, reason in selection.items() if not reason]
    if not found:
        raise UserError(f"the folder {folder} holds no file ending in {listed(READERS)}")
    try:
        chosen = _of_split(found, split)
        _refuse_splits_within(chosen)
        # Reading them all would train on a README, or on a converted copy.
        formats = sorted({format_of(path) for path in chosen})
        if len(formats) > 1:
            raise UserError(f"it mixes {' and '.join(formats)} files ({listed(chosen)})")
        _check_shards(chosen, folder)
    except UserError as error:
        raise UserError(f"the folder {folder}: {error}. Name the files to read, or give a glob") from None
    return selection | {folder / path: "another split" for path in set(found) - set(chosen)}


def _walked(folder: Path, split: str, seen: set[Path]) -> Selection:
    """What lies in and below a folder, sorted."""
    if folder.resolve() in seen:
        return {folder: "a link to a folder that is read already"}
    seen.add(folder.resolve())
    entries = [path for path in sorted(folder.iterdir()) if path.name not in _DESCRIPTIONS]
    if (shards := _saved_shards(folder)) is not None:
        return dict.fromkeys(shards, "") | {path: _LEFTOVER for path in entries if path not in shards}
    selection, saved_split = {}, _saved_split(folder, split)
    for path in entries:
        if saved_split and path != saved_split:
            selection[path] = "another split"
        elif path.name.startswith((".", "_")):
            selection[path] = "hidden"
        elif path.is_dir():
            selection |= _walked(path, split, seen)
        elif _CACHE.fullmatch(path.name):
            selection[path] = "a cache of datasets"
        else:
            selection[path] = "" if format_of(path) in READERS else "no known format"
    return selection


def _saved_shards(folder: Path) -> list[Path] | None:
    """The files of the data set, if `Dataset.save_to_disk` wrote this folder."""
    shards = _stated(folder / "state.json", "_data_files")
    return None if shards is None else [folder / shard["filename"] for shard in shards]


def _saved_split(folder: Path, split: str) -> Path | None:
    """The folder of the split to read, if `DatasetDict.save_to_disk` wrote this one."""
    names = _stated(folder / "dataset_dict.json", "splits")
    if not names:
        return None
    fitting = ([name for name in names if _splits_in(name) == {wanted}] for wanted in _SPLITS_FOR[split])
    chosen = next(filter(None, fitting), names)
    if len(chosen) > 1:
        raise UserError(f"{folder} has the splits {listed(names)}. Name one, as in {folder / chosen[0]}")
    return folder / chosen[0]


def _stated(file: Path, key: str) -> list | None:
    if not file.is_file():
        return None
    try:
        return json.loads(file.read_bytes()).get(key)
    except (ValueError, AttributeError) as error:
        raise UserError(f"cannot read {file}, which says what the folder holds: {error}") from None


def _splits_in(name: str) -> frozenset[str]:
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=train)(?=val|dev|test)", " ", name).lower()
    return frozenset(
        split for split, forms in _SPLIT_WORDS.items() if re.search(rf"(?<![a-z])({forms})(?![a-z])", words)
    )


def _named_part(path: Path) -> Path:
    """The path as far as its first part that names a split, or the empty path."""
    return next((part for part in [*reversed(path.parents), path] if _splits_in(part.name)), Path())


def _of_split(files: list[Path], split: str) -> list[Path]:
    """All the files if their names tell no splits apart, and otherwise those of this split."""
    by_splits = defaultdict(list)
    for path in files:
        by_splits[_splits_in(_named_part(path).name)].append(path)
    wanted = [frozenset([name]) for name in _SPLITS_FOR[split] if frozenset([name]) in by_splits]
    named = [splits for splits in by_splits if splits]
    if len(by_splits) == 1 or (wanted and len(named) == 1):
        return files
    if not wanted or any(len(splits) != 1 for splits in by_splits):
        raise UserError(f"cannot tell which files are its {_SPLITS_FOR[split][0]} split ({listed(files)})")
    chosen = by_splits[wanted[0]]
    if len(set(map(_subset, chosen))) > 1:
        raise UserError(f"it has several {min(wanted[0])} splits ({listed(chosen)})")
    return chosen


def _refuse_splits_within(files: list[Path]) -> None:
    """`training_data/test.jsonl` is no training file, though `train/unit_tests.jsonl` may be one."""
    inner = {path: str(path.relative_to(_named_part(path))) for path in files}
    named = {path: _splits_in(rest) for path, rest in inner.items() if _splits_in(rest)}
    for path, splits in named.items():
        leads = any(_splits_in(re.split(r"[\W_]", part)[0]) for part in Path(inner[path]).parts)
        if splits != _splits_in(_named_part(path).name) and (leads or len(set(named.values())) > 1):
            raise UserError(f"{path} is named after two splits")


def _subset(path: Path) -> tuple[Path, str]:
    """What tells `main/train` from `socratic/train`, and the hub's `train_sft` shards from `train_gen`."""
    part = _named_part(path)
    shard = _SHARD.match(part.name)
    return part.parent, shard["series"] if shard else ""


def _check_shards(files: list[Path], folder: Path) -> None:
    """Warn of missing shards. A file beside its compressed copy, or shards of two saves, are refused."""
    by_series = defaultdict(list)
    for path in files:
        shard = _SHARD.match(path.name)
        name, index, count = shard.groups() if shard else (without_compression(path.name), "0", "1")
        by_series[path.parent / name].append((path, index, count))
    for series, shards in by_series.items():
        paths, indices, counts = zip(*shards, strict=True)
        if len(set(counts)) > 1 or len(set(indices)) < len(paths):
            raise UserError(f"{listed(paths)} look like two versions of the same data")
        if len(paths) < int(counts[0]):
            console.warn(f"{folder} has only {len(paths)} of the {int(counts[0])} shards of {series}")
