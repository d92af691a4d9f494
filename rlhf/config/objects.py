"""Putting what a script gives `rlhf.train` into its settings."""

from collections.abc import Iterable, Mapping, Sized
from os import PathLike
from typing import Any

from models.errors import UserError
from rlhf.config.given import Given
from rlhf.config.loading import require_effect
from rlhf.config.schemas import Config


def with_objects(
    config: Config, reward: Any = None, data: Any = None, val: Any = None, callbacks: Iterable[Any] = ()
) -> Config:
    """`reward`, `data` and `val` take the place of their keys, and `callbacks` follow `run.callbacks`."""
    if not isinstance(config, Config):
        raise UserError(
            f"the config must come from rlhf.load_config for train, and not be a {type(config).__name__}"
        )
    if not isinstance(callbacks, list | tuple):
        raise UserError("callbacks must be a list")
    functions = reward if isinstance(reward, list | tuple) else [] if reward is None else [reward]
    changes: dict[str, dict[str, Any]] = {
        "reward": {"fn": list(map(_function, functions))} if functions else {},
        "data": {
            key: _rows(rows, key) for key, rows in {"train": data, "val": val}.items() if rows is not None
        },
        "run": {"callbacks": [*config.run.callback_entries, *map(Given.of, callbacks)]} if callbacks else {},
    }
    for key in {f"{name}.{key}" for name in ("reward", "data") for key in changes[name]} & {*config._typed}:
        raise UserError(f"{key} is both a setting and an argument; leave one out")
    config = config.model_copy(
        update={name: getattr(config, name).model_copy(update=own) for name, own in changes.items()}
    )
    if config.data.train is None:
        raise UserError("data.train is required, unless rlhf.train is given the rows as data=")
    try:
        config.reward.require_fitting_functions()
        config.require_groups()
    except ValueError as error:
        raise UserError(str(error)) from None
    require_effect(config)
    return config


def _function(function: Any) -> str:
    if isinstance(function, str):
        return function
    given = Given.of(function)
    try:
        given.__reduce__()
    except Exception as error:
        raise UserError(f"reward: {given.name} cannot be sent to its own process: {error}") from None
    return given


def _rows(rows: Any, split: str) -> str:
    """A generator would be empty when the run is started again."""
    if isinstance(rows, str | PathLike | Mapping) or not isinstance(rows, Sized) or hasattr(rows, "iloc"):
        raise UserError(
            f"the rows of data.{split} must be a list or a datasets.Dataset, not a {type(rows).__name__}. "
            f"Give a file as the setting data.{split}"
        )
    return Given.of(rows, split)
