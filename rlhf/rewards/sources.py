"""From the entries of `reward.fn` to plugins in their pools."""

import os
from collections import defaultdict
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from pathlib import Path

from models.errors import UserError, naming
from rlhf.config.data import Entry
from rlhf.config.python_object import PythonObject
from rlhf.config.reward import RewardSettings, is_url
from rlhf.data.columns import listed
from rlhf.plugins.loading import folder_of
from rlhf.plugins.placement import Placement
from rlhf.plugins.pool import Pool
from rlhf.plugins.runner import Plugin, Source
from rlhf.rewards.conventions.loading import BUILT_IN, JUDGE, load_function, plugin_of
from rlhf.rewards.conventions.verl import BuiltIn
from rlhf.sandbox.plugins import with_sandbox

_NO_LIMIT_S = 3 * 86_400


def is_server(entry: str) -> bool:
    return entry == JUDGE or is_url(entry)


def start_pools(
    settings: RewardSettings, log: Path | None, placement: Placement, stack: ExitStack
) -> list[tuple[Pool, int]]:
    """Each entry's pool, and its index there.

    Users' functions from different folders get different pools, since each folder may have a `utils.py`.
    """
    entries = settings.entries
    placements = [_placement_of(entry, placement) for entry in entries]
    for key in "python", "resources":
        if getattr(placement, key) and not any(getattr(each, key) for each in placements):
            raise UserError(f"reward.{key} would have no effect on {listed(entries)}")
    folders = [_folder(entry) for entry in settings.functions]
    shared = next(filter(None, folders), None)
    members: dict[tuple, list[int]] = defaultdict(list)
    for at, (folder, own) in enumerate(zip(folders, placements, strict=True)):
        members[folder or shared, own.python, bool(own.resources)].append(at)
    size = 1 if placement.debug else settings.processes or min(len(os.sched_getaffinity(0)), 8)
    concurrency = 1 if placement.debug else settings.concurrency
    places: dict[int, tuple[Pool, int]] = {}
    for rows in members.values():
        own = replace(placements[rows[0]], entries=[str(entries[at]) for at in rows])
        sources = [_source(entries[at], settings, settings.headers_for(at), own) for at in rows]
        with naming("reward.fn"):
            pool = stack.enter_context(closing(Pool(sources, size, concurrency, log, placement=own)))
        places |= {at: (pool, index) for index, at in enumerate(rows)}
    return [places[at] for at in range(len(entries))]


def load_entry(entry: Entry) -> Plugin:
    return plugin_of(entry.value, entry.name) if isinstance(entry, PythonObject) else load_function(entry)


def _placement_of(entry: Entry, placement: Placement) -> Placement:
    """Our graders need our interpreter. A server is called from here, where its URL and its key are known."""
    if isinstance(entry, PythonObject) and placement.python:
        raise UserError(f"reward.python cannot run {entry.name}, an object of this script. Name it in a file")
    if is_server(str(entry)):
        return replace(placement, python=None, resources=None)
    return replace(placement, python=None) if entry in BUILT_IN else placement


def _folder(entry: str) -> Path | None:
    """That of the user's code; a script's object has that of a module. Our own functions have none."""
    return None if entry in BUILT_IN or is_server(entry) else folder_of(entry.partition(":")[0])


def _source(entry: Entry, settings: RewardSettings, headers: dict[str, str], placement: Placement) -> Source:
    if is_server(name := str(entry)):
        from rlhf.rewards.judge import Judge  # httpx would slow every function's process down
        from rlhf.rewards.remote import Server

        server = Judge(settings, headers) if name == JUDGE else Server(name, settings, headers)
        server.check()
        load = partial(plugin_of, server, *((JUDGE, [BuiltIn]) if name == JUDGE else ("url",)))
        return Source(load, _NO_LIMIT_S, "three days")  # it keeps `reward.timeout_s` for each request itself
    is_unlimited = (
        placement.debug or name == "code"
    )  # which waits for its turn, and keeps the sandbox's limits
    limit = _NO_LIMIT_S if is_unlimited else settings.timeout_s, f"reward.timeout_s={settings.timeout_s:g}"
    ours = [BUILT_IN[name].partition(":")[0]] if name in BUILT_IN else []
    load = partial(load_entry, entry) if isinstance(entry, PythonObject) else partial(load_function, entry)
    source = Source(load, *limit, spread=bool(placement.resources), imports=ours)
    return source if placement.python else with_sandbox(source, is_needed=name == "code")
