"""From an entry of `reward.fn` to a plugin: a built-in, a file, a module, an entry point or a URL."""

import inspect
from collections.abc import Awaitable, Callable
from difflib import get_close_matches
from functools import partial
from typing import Any, NamedTuple

from models.errors import UserError
from rlhf.config.data import Entry
from rlhf.config.python_object import PythonObject
from rlhf.config.reward import RewardSettings, is_url
from rlhf.plugins.loading import Folder, file_of, users_traceback
from rlhf.plugins.outages import Outage
from rlhf.plugins.runner import Failure, Plugin, Source
from rlhf.rewards.contracts import CONTRACTS, Arguments, BadReturn, Grade, Signature, call, recognise

BUILT_IN = {
    "gsm8k": "rlhf.rewards.graders:gsm8k",
    "math": "rlhf.rewards.math_grader:math",
    "exact_match": "rlhf.rewards.graders:exact_match",
    "regex": "rlhf.rewards.graders:regex",
}
JUDGE = "judge"
_SERVER_LIMIT_S = 3 * 86_400  # a server keeps `reward.timeout_s` and `reward.retry_s` itself
_USUAL_NAMES = ("compute_score", "reward_func")  # verl's and OpenRLHF's

type Outcome = list[Grade] | Failure


class Question(NamedTuple):
    """The argument of one call."""

    samples: int
    arguments: Arguments


def source_of(entry: Entry, settings: RewardSettings, headers: dict[str, str]) -> Source:
    if isinstance(entry, PythonObject) or (entry != JUDGE and not is_url(entry)):
        place = "" if isinstance(entry, PythonObject) else BUILT_IN.get(entry, entry).partition(":")[0]
        limit_name = f"reward.timeout_s={settings.timeout_s:g}"
        return Source(place, partial(load_function, entry), settings.timeout_s, limit_name)
    from rlhf.rewards.judge import Judge
    from rlhf.rewards.remote import Server

    server = Judge(settings, headers) if entry == JUDGE else Server(entry, settings, headers)
    server.check()
    load = partial(_load_server, server, "url" if is_url(entry) else entry)
    return Source("", load, _SERVER_LIMIT_S, "three days")


def load_function(entry: Entry, folder: Folder) -> Plugin:
    place, _, name = BUILT_IN.get(str(entry), str(entry)).partition(":")
    try:
        if isinstance(entry, PythonObject):
            function = _scripts_function(entry)
        elif name or file_of(place):
            function, name = folder.load(place, [name] if name else _USUAL_NAMES)
        else:
            module, attribute = _entry_point(entry)
            function, name = folder.load(module, [attribute])[0], entry
        signature = recognise(function, name)
    except UserError as error:
        raise UserError(f"reward.fn: {entry}: {error}") from None
    return Plugin(partial(_grade, function, signature), signature.is_async, signature)


def _scripts_function(given: PythonObject) -> Any:
    try:
        return given.value
    except Exception as error:
        raise UserError(f"it fails in its own process:\n{users_traceback(error)}") from None


def _load_server(server: Any, name: str, folder: Folder) -> Plugin:
    signature = recognise(server, name)

    async def grade(question: Question) -> Outcome:
        outcome = await _grade(server, signature, question)  # type: ignore[misc]
        if isinstance(outcome, Failure):  # a reply of the wrong form
            raise Outage(f"{server}: {outcome.text}")
        return outcome

    return Plugin(grade, True, signature)


def _grade(function: Callable, signature: Signature, question: Question) -> Outcome | Awaitable[Outcome]:
    logs: Arguments = {}

    def read(value: Any) -> Outcome:
        try:
            return CONTRACTS[signature.contract].grades(value, question.samples, logs)
        except BadReturn as error:
            return Failure(str(error))

    async def read_later(value: Awaitable) -> Outcome:
        return read(await value)

    value = call(function, signature, question.arguments, logs)
    return read_later(value) if inspect.isawaitable(value) else read(value)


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
