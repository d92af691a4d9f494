"""Whose `models` and `workers` a process imports.

Users' repositories have packages of these names too, and Ray puts their folder first on the path.
"""

import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType

ROOT = Path(__file__).resolve().parents[1]
_CONTESTED = ("models", "workers")


class _Finder:
    ours = True

    @classmethod
    def find_spec(
        cls, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in _CONTESTED:
            return None
        # Order alone would not do: a folder without __init__.py loses to a package anywhere on the path.
        folders = [str(ROOT)] if cls.ours else [entry for entry in sys.path if not _is_our_root(entry)]
        return PathFinder.find_spec(name, folders)


def _is_our_root(folder: str) -> bool:
    """True for any copy of this project: an installed one may be on the path behind a checkout."""
    return Path(folder, "rlhf", "packages.py").is_file()


def prefer(*, ours: bool) -> None:
    """From now on, `import models` and `import workers` find our packages, or else the user's.

    Modules that have already imported the others keep working.
    """
    _Finder.ours = ours
    if _Finder not in sys.meta_path:
        sys.meta_path.insert(0, _Finder)
    for package in _CONTESTED:
        file = getattr(sys.modules.get(package), "__file__", None)
        is_ours = file is not None and Path(file).resolve() == ROOT / package / "__init__.py"
        if is_ours != ours:
            for name in [name for name in sys.modules if name.partition(".")[0] == package]:
                del sys.modules[name]
