"""A run folder may be someone else's, so its settings do nothing to this machine without the user's word."""

import os
import re
import sys
from collections.abc import Container, Mapping
from functools import cache
from pathlib import Path
from typing import Any

from models.errors import UserError
from models.files import storage
from rlhf import console
from rlhf.config import algorithm
from rlhf.config.loading import ALL_KEYS, format_override, within
from rlhf.rewards.conventions.loading import BUILT_IN
from rlhf.runs import files, user_code

_SECTIONS = "|".join({key.partition(".")[0] for key in ALL_KEYS})
# To a resolver, such as the environment's, or to another key. A prompt's `${price}` is none.
REFERENCE = re.compile(rf"\$\{{(bundled:|(oc|{_SECTIONS})?\.)")
# Under these, anything but a number or a built-in's name can run code or contact a host.
_POWERFUL = (
    *user_code.KEYS,
    *("agent", "sandbox", "reward.python", "rollout.engine", "model.config"),
    *("cluster.address", "run.trackers"),
)
_BUILT_IN: dict[str, Container[str]] = {f"algorithm.{key}": x for key, x in algorithm.BUILT_IN.items()}
_BUILT_IN["reward.fn"] = BUILT_IN


def require_trust(settings: Mapping[str, Any], run: Path) -> None:
    """Refuse a stranger's settings that run code, contact a host or read the environment, or ask first."""
    risky = tuple(format_override(*each) for each in settings.items() if _is_risky(*each))
    if risky and not _is_own(run):
        _ask(risky, run)


def _is_own(run: Path) -> bool:
    """Whether the settings are in the very file that a launch by this user has written."""
    if storage.is_remote(run) or not (run / files.INODE).is_file():
        return False
    status = (run / "config.yaml").lstat()
    return status.st_uid == os.getuid() and (run / files.INODE).read_bytes() == b"%d" % status.st_ino


@cache  # once for all runs of a sweep
def _ask(risky: tuple[str, ...], run: Path) -> None:
    text = "\n  ".join([f"these settings of {run} run code, contact a host or read the environment:", *risky])
    if sys.stdin.isatty() and sys.stdout.isatty():
        console.warn(text)
        print("Do you trust them? [y/N] ", end="", flush=True)
        if sys.stdin.readline().strip().lower() in ("y", "yes"):
            return
    raise UserError(f"{text}\nIf the run is yours, or you trust them, add --trust")


def _is_risky(key: str, value: Any) -> bool:
    if value is None or (key in ALL_KEYS and value == ALL_KEYS[key].default):
        return False
    entries = value if isinstance(value, list) else [value]
    if REFERENCE.search(str(value)) or any(map(storage.is_url, entries)):
        return True
    names = (str(each) for each in entries if type(each) not in (int, float))
    return within(key, *_POWERFUL) and any(name not in _BUILT_IN.get(key, ()) for name in names)
