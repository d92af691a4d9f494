"""Digests of the user's code that a run's settings name, so that a resume notices an edit."""

import ast
import hashlib
import inspect
import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from rlhf.config.data import Entry
from rlhf.config.loading import flatten
from rlhf.config.python_object import PythonObject
from rlhf.config.schemas import BaseConfig
from rlhf.packages import ROOT
from rlhf.plugins.loading import file_of

KEYS = (
    *("reward.fn", "run.callbacks", "algorithm.advantage", "algorithm.loss"),
    *("agent.fn", "agent.env", "agent.tools", "agent.format"),
)
_MAX_FILES = 200  # for each entry
_OUR_PACKAGES = [ROOT / name for name in ("rlhf", "workers", "models")]


def digests(config: BaseConfig) -> dict[str, dict[str, str]]:
    """For each key that names code, the SHA-256 of each of its files or of a script's function."""
    settings = flatten({name: vars(section) for name, section in config if name != "user"})
    found: dict[str, dict[str, str]] = {}
    for key in KEYS:
        value = settings.get(key) or []
        for entry in [value] if isinstance(value, str) else value:
            for name, source in _sources(entry):
                found.setdefault(key, {})[name] = f"sha256:{hashlib.sha256(source).hexdigest()}"
    return found


def _sources(entry: Entry) -> Iterator[tuple[str, bytes]]:
    if isinstance(entry, PythonObject):
        own = getattr(entry.value, "func", entry.value)  # of a partial
        with suppress(OSError, TypeError):  # Python keeps no source of what was typed at its prompt
            definition = own if inspect.isroutine(own) or inspect.isclass(own) else type(own)
            yield entry.name, inspect.getsource(definition).encode()
        return
    place, has_name, _ = entry.partition(":")
    if "://" in entry:
        return
    if file := file_of(place) or (Path(place) if place.endswith((".json", ".yaml", ".yml")) else None):
        for path, source in _with_imports(file, file.parent):
            yield os.path.normpath(Path(place).parent / os.path.relpath(path, file.parent)), source
    elif has_name:
        roots = (Path(each) for each in (".", *sys.path))
        modules = ((file, root) for root in roots for file in _files_of(root, place.split(".")))
        for file, root in [*modules][:1]:
            yield from ((os.path.relpath(path, root), source) for path, source in _with_imports(file, root))


def _with_imports(file: Path, root: Path) -> Iterator[tuple[Path, bytes]]:
    """The file, and those below `root` that it imports, directly or not."""
    files = [file]
    for path in files:
        with suppress(OSError, SyntaxError, ValueError):  # which whatever loads the file reports
            yield path, (source := path.read_bytes())
            for imported in _imports(ast.parse(source), path, root) if path.suffix == ".py" else ():
                is_ours = any(map(imported.resolve().is_relative_to, _OUR_PACKAGES))
                if imported not in files and not is_ours and len(files) < _MAX_FILES:
                    files.append(imported)


def _imports(tree: ast.AST, file: Path, root: Path) -> Iterator[Path]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            for alias in node.names:
                yield from _files_of(root, alias.name.split("."))
        elif isinstance(node, ast.ImportFrom) and node.level <= len(file.parents):
            start = file.parents[node.level - 1] if node.level else root
            module = node.module.split(".") if node.module else []
            for parts in module, *([*module, alias.name] for alias in node.names):
                yield from _files_of(start, parts)


def _files_of(root: Path, module: list[str]) -> list[Path]:
    stem = root.joinpath(*module)
    return [file for file in (stem / "__init__.py", Path(f"{stem}.py")) if file.is_file()]
