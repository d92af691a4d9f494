"""From `file.py:name` or `package.module:name` to the user's function."""

import ast
import importlib
import sys
import traceback
from collections.abc import Sequence
from contextlib import suppress
from operator import attrgetter
from pathlib import Path
from types import ModuleType
from typing import Any

from models.errors import UserError, naming
from rlhf.packages import ROOT

_MAX_TRACEBACK = 8000  # characters
_LIBRARY_FOLDERS = {"site-packages", "dist-packages"}  # their modules may not survive a second import


def load(place: str, names: Sequence[str]) -> tuple[Any, str]:
    """The first of `names` that a file or a module defines, and that name."""
    try:
        module = _import_file(path) if (path := file_of(place)) else importlib.import_module(place)
    except UserError:
        raise
    except (Exception, SystemExit) as error:
        raise UserError(f"it fails on import:\n{users_traceback(error)}") from None
    for name in names:
        with suppress(AttributeError):
            return attrgetter(name)(module), name
    members = vars(module).items()
    own = [name for name, value in members if getattr(value, "__module__", None) == module.__name__]
    raise UserError(f"there is no {' or '.join(names)} in {place}. It defines: {', '.join(own) or 'nothing'}")


def load_here(label: str, entry: str) -> Any:
    """What an entry names, imported into the controller.

    The user's modules then leave `sys.modules`, so that cloudpickle sends them by value and the next run
    reads them anew. Their folders go to the end of the import path, where they hide no library.
    """
    place, _, name = entry.rpartition(":")
    path, modules = list(sys.path), set(sys.modules)
    sys.path.insert(0, home := str(folder_of(place)))
    try:
        with naming(label):
            if not place:
                raise UserError("write it as file.py:name or package.module:name")
            return load(place, [name])[0]
    finally:
        added = [folder for folder in sys.path if folder not in path]
        _forget(sys.modules.keys() - modules, [home, *added])
        sys.path[:] = path + added


def _forget(names: set[str], folders: Sequence[str]) -> None:
    """Take out of `sys.modules` those of these modules that come from these folders."""
    own = {path.resolve() for path in map(Path, folders) if _LIBRARY_FOLDERS.isdisjoint(path.parts)}
    tops = {name for name in names if "." not in name and own & _folders_holding(sys.modules[name])}
    for name in names:
        if name.partition(".")[0] in tops:
            del sys.modules[name]


def _import_file(path: Path) -> ModuleType:
    """The file's module, which is run only the first time."""
    if not path.is_file() or path.suffix != ".py":
        raise UserError(f"there is no Python file {path}")
    if sys.path[0] != str(path.parent):
        sys.path.insert(0, str(path.parent))
    source = ast.parse(path.read_bytes(), path)
    if depth := max((node.level for node in ast.walk(source) if type(node) is ast.ImportFrom), default=0):
        return _import_from_package(path, depth)
    if (path.parent / "__init__.py").exists():  # it may import its own package by name
        sys.path.append(str(_outermost_package(path.parent).parent))
    # Under its own name if that is free, so that a sibling which imports it shares its state.
    name = path.stem.replace(".", "_")
    while name in sys.modules or name in sys.stdlib_module_names:
        if getattr(sys.modules.get(name), "__file__", None) == str(path):
            return sys.modules[name]
        name += "_"
    module = sys.modules[name] = ModuleType(name)
    module.__file__ = str(path)
    try:
        exec(compile(source, path, "exec", dont_inherit=True), vars(module))
    except BaseException:
        del sys.modules[name]
        raise
    return module


def _import_from_package(path: Path, depth: int) -> ModuleType:
    """For a file with relative imports, which reach up so many folders."""
    top = _outermost_package(path.parents[min(depth, len(path.parents)) - 1])
    sys.path.insert(0, str(top.parent))
    package = importlib.import_module(top.name)
    if str(top) not in getattr(package, "__path__", ()):
        raise UserError(f"its package {top} has the name of another module; rename that folder")
    parts = path.relative_to(top.parent).with_suffix("").parts
    return importlib.import_module(".".join(parts).removesuffix(".__init__"))


def _outermost_package(folder: Path) -> Path:
    while folder != folder.parent and (folder.parent / "__init__.py").exists():
        folder = folder.parent
    return folder


def _folders_holding(module: ModuleType) -> set[Path]:
    found = getattr(module, "__dict__", {})  # lazy modules answer getattr by importing more
    locations = found.get("__path__") or [found.get("__file__")]
    return {Path(each).parent.resolve() for each in locations if isinstance(each, str)}


def file_of(place: str) -> Path | None:
    """The file that the part of an entry before its colon names, unless it names a module."""
    return Path(place).expanduser().resolve() if place.endswith(".py") or "/" in place else None


def folder_of(place: str) -> Path:
    """Where a file's siblings are imported from. For a module it is the working directory."""
    return file.parent if (file := file_of(place)) else Path.cwd()


def users_traceback(error: BaseException) -> str:
    """The traceback without the frames that lead up to the user's code."""
    summary = traceback.TracebackException.from_exception(error)
    ours = (f"{ROOT / 'rlhf'}/", "<frozen", str(Path(importlib.__file__).parent), ast.__file__)
    summary.stack[:] = [frame for frame in summary.stack if not frame.filename.startswith(ours)]
    text, half = "".join(summary.format()).rstrip(), _MAX_TRACEBACK // 2
    return text if len(text) <= _MAX_TRACEBACK else f"{text[:half]}\n...\n{text[-half:]}"
