"""The settings that `rlhf score` takes from the run folder in which its samples lie."""

import shlex
from pathlib import Path
from typing import Any

import yaml

from models.errors import UserError
from models.files import storage
from rlhf.config.loading import flatten, format_override, within
from rlhf.config.python_object import PREFIX
from rlhf.rewards.sources import BUILT_IN
from rlhf.runs.lock import is_run_folder
from rlhf.secrets import MASK, masked

_USED = {"model": ["path"], "rollout": ["max_response_tokens"], "data": None, "reward": None}  # None is all
_PLACES = ("model.path", "data.train", "data.val", "reward.model")


def run_holding(file: str) -> Path | None:
    samples = storage.path_of(file, "FILE").parent
    return samples.parent if samples.name == "samples" and is_run_folder(samples.parent) else None


def stored_settings(run: Path, trusted: bool, given: dict[str, Any]) -> dict[str, Any]:
    """What lies beneath the `given` settings.

    Unless the folder is `trusted`, it may not choose code to run, hosts or environment variables.
    """
    try:
        tree = yaml.safe_load((run / "config.yaml").read_bytes())
        stored = {name: {key: tree[name][key] for key in keys or tree[name]} for name, keys in _USED.items()}
    except (KeyError, TypeError):
        raise UserError(f"{run / 'config.yaml'} holds no settings of an RL run") from None
    stored["user"] = tree.get("user", {})
    reward, named = stored["reward"], flatten(given)
    if "reward.fn" in named and masked(named["reward.fn"]) != masked(reward.get("fn")):
        reward |= {"kwargs": {}, "weights": None, "sources": None, "headers": {}}  # of the run's functions
    stored["data"] |= {key: None for key in ("train", "val") if _is_a_scripts(stored["data"].get(key))}
    if _is_a_scripts(reward.get("fn")) and "reward.fn" not in named:
        raise UserError(f"{run} got its reward function from a script. Name it as reward.fn=file.py:name")
    inherited = {
        key: value
        for key, value in flatten(stored).items()
        if not any(within(key, each) or within(each, key) for each in named)
    }
    if hidden := [key for key, value in inherited.items() if _is_masked(key, value)]:
        raise UserError(f"a run folder keeps no secrets, so give {', '.join(hidden)} on the command line")
    if not trusted:
        risky = [format_override(key, value) for key, value in inherited.items() if _is_risky(key, value)]
        if risky:
            raise UserError(
                f"{run} may be someone else's, and its settings would run code, contact a host or read your "
                f"environment. If you trust them, add --trust, or these: {shlex.join(risky)}"
            )
    return stored


def _is_a_scripts(value: Any) -> bool:
    return any(str(each).startswith(PREFIX) for each in (value if isinstance(value, list) else [value]))


def _is_masked(key: str, value: Any) -> bool:
    return MASK in str(value) if key.startswith("reward.") or "://" in str(value) else False


def _is_risky(key: str, value: Any) -> bool:
    entries = value if isinstance(value, list) else [value]
    if key == "reward.fn":
        return any(entry is not None and str(entry) not in BUILT_IN for entry in entries)
    if key == "reward.judge.url":
        return value is not None
    return "${" in str(value) or (key in _PLACES and any(map(storage.is_url, entries)))
