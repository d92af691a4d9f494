"""From the entries of `reward.fn` to plugins in their pools."""

import os
from collections import defaultdict
from collections.abc import Sequence
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path

from models.errors import UserError
from rlhf.config.data import Entry
from rlhf.config.python_object import PythonObject
from rlhf.config.reward import RewardSettings, is_url
from rlhf.data.columns import spelling
from rlhf.plugins.loading import folder_of
from rlhf.plugins.pool import Pool
from rlhf.plugins.runner import Plugin, Source
from rlhf.rewards.conventions.base import Reward
from rlhf.rewards.conventions.loading import BUILT_IN, JUDGE, load_function, plugin_of
from rlhf.rewards.conventions.verl import BuiltIn
from rlhf.sandbox.plugins import with_sandbox

_NO_LIMIT_S = 3 * 86_400


def is_server(entry: str) -> bool:
    return entry == JUDGE or is_url(entry)


def start_pools(
    entries: Sequence[Entry], settings: RewardSettings, log: Path | None, debug: bool, stack: ExitStack
) -> list[tuple[Pool, int]]:
    """Each entry's pool, and its index there.

    Users' functions from different folders get different pools, since each folder may have a `utils.py`.
    """
    folders = [_folder(entry) for entry in entries]
    shared = next(filter(None, folders), None)
    members: dict[Path | None, list[int]] = defaultdict(list)
    for at, folder in enumerate(folders):
        members[folder or shared].append(at)
    sources = [_source(entry, settings, settings.headers_for(at), debug) for at, entry in enumerate(entries)]
    size = 1 if debug else settings.processes or min(len(os.sched_getaffinity(0)), 8)
    places: dict[int, tuple[Pool, int]] = {}
    for own in members.values():
        try:
            pool = Pool(
                [sources[at] for at in own], size, 1 if debug else settings.concurrency, log, debug=debug
            )
        except UserError as error:
            raise UserError(f"reward.fn: {error}") from None
        stack.enter_context(closing(pool))
        places |= {at: (pool, index) for index, at in enumerate(own)}
    return [places[at] for at in range(len(entries))]


def load_entry(entry: Entry) -> Plugin:
    return plugin_of(entry.value, entry.name) if isinstance(entry, PythonObject) else load_function(entry)


def columns_for(reward: Reward, columns: Sequence[str]) -> list[str]:
    """The data's columns that a function is given, spelled as its parameters are."""
    if not reward.takes_columns:
        return []
    named = [name for name in reward.parameters if spelling(name, columns)]
    return list(dict.fromkeys([*named, *(columns if reward.takes_any else ())]))


def _folder(entry: Entry) -> Path | None:
    """That of the user's code. Our own functions have none."""
    if isinstance(entry, PythonObject):
        return Path.cwd()
    return None if entry in BUILT_IN or is_server(entry) else folder_of(entry.partition(":")[0])


def _source(entry: Entry, settings: RewardSettings, headers: dict[str, str], debug: bool) -> Source:
    if is_server(name := str(entry)):
        from rlhf.rewards.judge import Judge  # httpx would slow every function's process down
        from rlhf.rewards.remote import Server

        server = Judge(settings, headers) if name == JUDGE else Server(name, settings, headers)
        server.check()
        load = partial(plugin_of, server, *((JUDGE, [BuiltIn]) if name == JUDGE else ("url",)))
        return Source(load, _NO_LIMIT_S, "three days")  # it keeps `reward.timeout_s` for each request itself
    is_unlimited = debug or name == "code"  # which waits for its turn, and keeps the sandbox's limits
    limit = _NO_LIMIT_S if is_unlimited else settings.timeout_s, f"reward.timeout_s={settings.timeout_s:g}"
    ours = [BUILT_IN[name].partition(":")[0]] if name in BUILT_IN else []
    load = partial(load_entry, entry) if isinstance(entry, PythonObject) else partial(load_function, entry)
    return with_sandbox(Source(load, *limit, imports=ours), is_needed=name == "code")
