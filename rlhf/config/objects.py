"""Putting what a script gives `rlhf.train`, `sft`, `rm` or `dpo` into its settings."""

import pickle
from collections.abc import Mapping, Sequence, Sized
from os import PathLike
from typing import Any

from models.errors import UserError
from rlhf.config.loading import require_complete
from rlhf.config.python_object import PythonObject
from rlhf.config.schemas import BaseConfig


def with_objects[Schema: BaseConfig](
    config: Schema, reward: Any = None, data: Any = None, val: Any = None, callbacks: Sequence[Any] = ()
) -> Schema:
    """`reward`, `data` and `val` take the place of their keys, and `callbacks` follow `run.callbacks`."""
    if not isinstance(config, BaseConfig):
        raise UserError(f"the config must come from rlhf.load_config, and not be a {type(config).__name__}")
    if not isinstance(callbacks, list | tuple):
        raise UserError("callbacks must be a list")
    functions = reward if isinstance(reward, list | tuple) else [] if reward is None else [reward]
    entries = {
        "reward.fn": list(map(_function, functions)),
        "data.train": _rows(data, "train"),
        "data.val": _rows(val, "val"),
    }
    for key in filter(entries.get, config._typed):
        raise UserError(f"{key} is both a setting and an argument; leave one out")
    if callbacks:
        entries["run.callbacks"] = [*config.run.callback_entries, *map(PythonObject, callbacks)]
    config = config.replaced({key: value for key, value in entries.items() if value})
    require_complete(config)
    return config


def _function(function: Any) -> str | PythonObject:
    if isinstance(function, str):
        return function
    entry = PythonObject(function)
    try:
        pickle.dumps(entry)
    except Exception as error:
        raise UserError(f"reward: {entry.name} cannot be sent to its own process: {error}") from None
    return entry


def _rows(rows: Any, split: str) -> list[str | PythonObject]:
    """A generator would be empty when the run is started again."""
    if rows is None:
        return []
    if isinstance(rows, str | PathLike | Mapping) or not isinstance(rows, Sized) or hasattr(rows, "iloc"):
        raise UserError(
            f"the rows of data.{split} must be a list or a datasets.Dataset, not a {type(rows).__name__}. "
            f"Give a file as the setting data.{split}"
        )
    return [PythonObject(rows, split)]
