"""From an entry of `reward.fn` to a plugin, in the process that runs it."""

import inspect
from collections.abc import Callable, Sequence
from difflib import get_close_matches
from typing import Any

from models.errors import UserError, naming
from rlhf.plugins.loading import file_of, load
from rlhf.plugins.runner import Plugin
from rlhf.rewards.conventions.base import Reward
from rlhf.rewards.conventions.openrlhf import OpenRlhf
from rlhf.rewards.conventions.trl import Trl
from rlhf.rewards.conventions.verl import BatchedVerl, BuiltIn, Verl

BUILT_IN = {
    "gsm8k": "rlhf.rewards.graders:gsm8k",
    "math": "rlhf.rewards.math_grader:math",
    "geometry3k": "rlhf.rewards.math_grader:geometry3k",
    "exact_match": "rlhf.rewards.graders:exact_match",
    "regex": "rlhf.rewards.graders:regex",
    "code": "rlhf.rewards.code.grader:code",
}
JUDGE = "judge"
CONVENTIONS = (Trl, OpenRlhf, BatchedVerl, Verl)  # the first that a function's parameters suggest is taken
FORMS = "\n".join(f"  {each.form}" for each in (Verl, BatchedVerl, Trl, OpenRlhf))
_USUAL_NAMES = ("compute_score", "reward_func")  # verl's and OpenRLHF's


def load_function(entry: str) -> Plugin:
    """The plugin for a built-in grader, a file, a module or an installed entry point."""
    place, _, name = BUILT_IN.get(entry, entry).partition(":")
    with naming(entry):
        if name or file_of(place):
            function, name = load(place, [name] if name else _USUAL_NAMES)
        else:
            module, attribute = _entry_point(entry)
            function, name = load(module, [attribute])[0], entry
        return plugin_of(function, name, [BuiltIn] if entry in BUILT_IN else CONVENTIONS)


def plugin_of(function: Callable, name: str, conventions: Sequence[type[Reward]] = CONVENTIONS) -> Plugin:
    """Its calls take the function's arguments and the number of episodes. Its description is a `Reward`."""
    reward = recognise(function, name, conventions)
    is_async = inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)
    return Plugin(lambda question: reward.call(function, *question), is_async, reward)


def recognise(function: Any, name: str, conventions: Sequence[type[Reward]] = CONVENTIONS) -> Reward:
    """How to call the function, which the names of its parameters decide."""
    try:
        signature = inspect.signature(function)
    except (TypeError, ValueError):
        raise UserError(f"it is not a function. The accepted forms are:\n{FORMS}") from None
    names, parameters = list(signature.parameters), list(signature.parameters.values())
    fits = [each for each in conventions if set(each.markers).intersection(names)]
    if parameters and parameters[-1].kind is inspect.Parameter.VAR_KEYWORD:  # which may hold the response
        fits += [each for each in conventions if names[0] in each.given]
    if not fits or inspect.isclass(function) or not (reward := fits[0].of(name, parameters)):
        raise UserError(f"{name}{signature} has none of the accepted forms, each also async:\n{FORMS}")
    return reward


def _entry_point(name: str) -> tuple[str, str]:
    """The module and the attribute of an installed reward."""
    from importlib.metadata import entry_points

    installed = entry_points(group="rlhf.rewards")
    if name in installed.names:
        return installed[name].module, installed[name].attr
    known = [*BUILT_IN, JUDGE, *sorted(installed.names)]
    hint = "".join(f" Did you mean {near}?" for near in get_close_matches(name, known, 1))
    raise UserError(
        f"no reward has this name.{hint} "
        f"Give file.py:name, package.module:name, a URL, or one of {', '.join(known)}"
    )
