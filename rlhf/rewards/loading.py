"""From an entry of `reward.fn` to a function: a built-in, a file, a module, an entry point or a URL."""

import importlib
import importlib.util
import sys
import traceback
from contextlib import suppress
from difflib import get_close_matches
from operator import attrgetter
from pathlib import Path
from types import ModuleType
from typing import Any

from models.errors import UserError
from rlhf.rewards.contracts import Signature, recognise

BUILT_IN = {
    "gsm8k": "rlhf.rewards.graders:gsm8k",
    "math": "rlhf.rewards.math_grader:math",
    "exact_match": "rlhf.rewards.graders:exact_match",
    "regex": "rlhf.rewards.graders:regex",
}
_USUAL_NAMES = ("compute_score", "reward_func")  # verl's and OpenRLHF's


def load(entry: str) -> tuple[Any, Signature]:
    try:
        function, name = _find(entry)
        return function, recognise(function, name)
    except UserError as error:
        raise UserError(f"reward.fn: {entry}: {error}") from None
    except (Exception, SystemExit) as error:
        raise UserError(f"reward.fn: {entry} fails on import:\n{users_traceback(error)}") from None


def users_traceback(error: BaseException) -> str:
    """Without the frames that lead up to the user's code."""
    summary = traceback.TracebackException.from_exception(error)
    ours = (str(Path(__file__).parent), "<frozen", str(Path(importlib.__file__).parent))
    summary.stack[:] = [frame for frame in summary.stack if not frame.filename.startswith(ours)]
    text = "".join(summary.format()).rstrip()
    return text if len(text) <= 8000 else f"{text[:4000]}\n...\n{text[-4000:]}"


def _find(entry: str) -> tuple[Any, str]:
    place, _, name = BUILT_IN.get(entry, entry).partition(":")
    if place.endswith(".py") or "/" in place:
        module = _import_file(Path(place).expanduser().absolute())
    elif name:
        module = importlib.import_module(place)
    else:
        return _entry_point(entry), entry
    names = [name] if name else _USUAL_NAMES
    for each in names:
        with suppress(AttributeError):
            return attrgetter(each)(module), each
    own = [
        key for key, value in vars(module).items() if getattr(value, "__module__", None) == module.__name__
    ]
    raise UserError(f"there is no {' or '.join(names)} in {place}. It defines: {', '.join(own) or 'nothing'}")


def _import_file(path: Path) -> ModuleType:
    if not path.is_file() or path.suffix != ".py":
        raise UserError(f"there is no Python file {path}")
    sys.path.insert(0, str(path.parent))
    # Under its own name if that is free, so that a sibling which imports it shares its state.
    name = path.stem
    while name in sys.modules or name in sys.stdlib_module_names:
        if getattr(sys.modules.get(name), "__file__", None) == str(path):
            return sys.modules[name]
        name += "_"
    spec: Any = importlib.util.spec_from_file_location(name, path)
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise
    return module


def _entry_point(name: str) -> Any:
    from importlib.metadata import entry_points

    installed = entry_points(group="rlhf.rewards")
    if name in installed.names:
        return installed[name].load()
    known = [*BUILT_IN, *sorted(installed.names)]
    hint = "".join(f" Did you mean {near}?" for near in get_close_matches(name, known, 1))
    raise UserError(
        f"no reward has this name.{hint} "
        f"Give file.py:name, package.module:name, a URL, or one of {', '.join(known)}"
    )
