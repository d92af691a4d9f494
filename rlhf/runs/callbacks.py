"""A user's callbacks. They run in the controller, and each has any of the methods in `_HOOKS`."""

import inspect
import json
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from models.errors import RunStopped, UserError
from rlhf import console
from rlhf.config.data import Entry
from rlhf.config.python_object import PythonObject
from rlhf.config.schemas import BaseConfig, Config
from rlhf.data.prompts import Prompt
from rlhf.episode import Episode
from rlhf.plugins.loading import load_here, users_traceback
from rlhf.runs.step import Step
from rlhf.runs.stored_batch import prompts_of, restored_batch, stored_batch
from workers.batch import Batch, Columns

_HOOKS = {  # with their parameters
    "keep_prompt": ("prompt",),
    "on_batch": ("step", "prompts", "batch"),
    "on_step_end": ("step",),
    "state_dict": (),
    "load_state_dict": ("state",),
}
_OF_ROLLOUTS = ("keep_prompt", "on_batch")
_STORED_BATCH = "rlhf.Batch"  # in a state, the only key of a dict that stands for one
_MADE_LATER = (
    *(
        "values",
        "ref_logprobs",
        "old_logprobs",
        "teacher_logprobs",
        "teacher_top_ids",
        "teacher_top_logprobs",
    ),
    *("advantages", "returns", "weight"),
)


@dataclass(frozen=True)
class StepView:
    """What a callback gets of a step."""

    number: int
    metrics: dict[str, float]  # what is added here is logged
    stop: Callable[[], None]  # makes this step the run's last


class Callbacks:
    def __init__(self, config: BaseConfig) -> None:
        self._names: set[str] = set()
        # For each hook, the method of each callback that has it, by the callback's name
        self._hooks: dict[str, dict[str, Callable[..., Any]]] = {hook: {} for hook in _HOOKS}
        for entry in config.run.callback_entries:
            name = str(entry).rpartition(":")[2]
            while name in self._names:
                name += "'"
            self._names.add(name)
            for hook, method in _hooks_of(entry, config).items():
                self._hooks[hook][name] = _naming_errors(f"the callback {name}.{hook}", RunStopped)(method)
        self._first_states = dict(self.states())
        if not isinstance(config, Config):
            self.refuse_rollout_hooks("only rlhf train samples")
        elif config.batch.mini_batch_prompts > config.batch.prompts and not self._hooks["on_batch"]:
            raise UserError(
                f"batch.prompts_per_update is larger than batch.prompts ({config.batch.prompts}), and no "
                "callback has on_batch to add prompts"
            )

    def __contains__(self, name: str | None) -> bool:
        return name in self._names

    def refuse_rollout_hooks(self, reason: str) -> None:
        for hook in _OF_ROLLOUTS:
            for name in self._hooks[hook]:
                raise UserError(f"the callback {name} has {hook}, which would never be called: {reason}")

    def keeps(self, prompt: Prompt) -> bool:
        return all((kept := keep(prompt)) is None or kept for keep in self._hooks["keep_prompt"].values())

    def on_batch(self, step: Step, batch: Batch) -> Batch:
        """The batch as the callbacks leave it, with the column `replayed` for the responses that they add."""
        if not len(batch) or not self._hooks["on_batch"]:
            return batch
        fresh, batch = set(batch.episodes), with_token_rewards(batch)
        for name in self._hooks["on_batch"]:
            label, could_train = f"{name}.on_batch", _trains_anything(batch)
            masks = _masks(batch)
            changed = self._call("on_batch", name, step, prompts_of(batch), batch)
            batch = _narrowed(_checked(batch if changed is None else changed, batch, label), masks)
            if could_train and not _trains_anything(batch):
                console.warn(
                    f"step {step.number} trains nothing: after {label}, every reward is NaN or infinite, "
                    "or no token is left"
                )
        replayed = [each not in fresh for each in batch.episodes] or [False] * len(batch)
        return batch.with_per_response(replayed=torch.tensor(replayed, dtype=torch.bool))

    def on_step_end(self, step: Step) -> None:
        for name in self._hooks["on_step_end"]:
            self._call("on_step_end", name, step)

    def states(self) -> Iterator[tuple[str, str]]:
        """Each callback's name, and its state as JSON."""
        return ((name, _as_json(hook(), name)) for name, hook in self._hooks["state_dict"].items())

    def restore(self, states: dict[str, str]) -> None:
        """A callback that is not among these goes back to how it began."""
        for name, load in self._hooks["load_state_dict"].items():
            load(json.loads(states.get(name, self._first_states[name]), object_hook=_with_batches))

    def _call(self, hook: str, name: str, step: Step, *arguments: Any) -> Any:
        """Call a hook with a view of the step, whose metrics stay numbers whatever the callback does."""
        view = StepView(step.number, dict(step.metrics), lambda: setattr(step, "stopped_by", name))
        result = self._hooks[hook][name](view, *arguments)
        with _naming_errors(f"{name}.{hook}", UserError):
            step.metrics = as_numbers(view.metrics)
        return result


@contextmanager
def _naming_errors(label: str, kind: type[Exception]) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        raise UserError(f"{label}: {error}") from error
    except (Exception, SystemExit) as error:
        raise kind(f"{label} raised:\n{users_traceback(error)}") from error


def with_token_rewards(batch: Batch) -> Batch:
    """The batch with that column, so that the batches which a user gets in any two steps can be joined."""
    if "token_rewards" in batch:
        return batch
    return batch.with_per_token(token_rewards=torch.zeros(len(batch.response_ids)))


def _masks(batch: Batch) -> dict[Episode, Tensor]:
    """A copy of each episode's mask, which is an agent's or an earlier callback's."""
    masks = batch.split(batch["mask"].clone()) if "mask" in batch else ()
    return {each: mask for each, mask in zip(batch.episodes, masks, strict=False) if each}


def _narrowed(batch: Batch, masks: dict[Episode, Tensor]) -> Batch:
    """The batch without the tokens that these earlier masks leave out, or that the policy has not sampled."""
    if not masks:
        return batch
    mask = batch["mask"] & batch["sampled"] if "sampled" in batch else batch["mask"].clone()
    for episode, own in zip(batch.episodes, batch.split(mask), strict=False):
        if episode in masks and len(own) == len(masks[episode]):
            own &= masks[episode]
    return batch.with_per_token(mask=mask)


def _trains_anything(batch: Batch) -> bool:
    scored = batch["reward"].isfinite() if "reward" in batch else torch.ones(len(batch), dtype=torch.bool)
    return bool((batch.spread(scored) & batch["mask"]).any() if "mask" in batch else scored.any())


def _checked(changed: Any, given: Batch, label: str) -> Batch:
    """What a callback has made of a batch, if that can be trained on."""
    if not isinstance(changed, Batch):
        raise UserError(f"{label} must return None or a Batch, not a {type(changed).__name__}")
    for column in filter(changed.__contains__, _MADE_LATER):
        raise UserError(f"{label}: the step makes the column {column} itself; use another name")
    for column in changed.per_token.keys() & changed.per_response.keys():
        raise UserError(f"{label}: the column {column} is there both for each token and for each response")
    masks = {"mask": torch.ones(0, dtype=torch.bool)} if "mask" in changed else {}
    per_token = _like(changed.per_token, masks | given.per_token, len(changed.response_ids), "token", label)
    per_response = _like(changed.per_response, given.per_response, len(changed), "response", label)
    return replace(changed, per_token=per_token, per_response=per_response)


def _like(columns: Columns, given: Columns, length: int, unit: str, label: str) -> Columns:
    """The columns, of which those that were `given` must keep their shape, and get their dtype back."""
    columns = dict(columns)
    for name, before in given.items():
        column, shape = columns.get(name), (length, *before.shape[1:])
        if not isinstance(column, Tensor) or column.shape != shape:
            found = (
                f"the shape {tuple(column.shape)}" if isinstance(column, Tensor) else type(column).__name__
            )
            raise UserError(
                f"{label}: the column {name} must be a tensor of the shape {shape}, with an entry for each "
                f"{unit}, not {'missing' if column is None else found}"
            )
        if before.dtype == torch.bool and column.dtype != torch.bool:
            raise UserError(f"{label}: the column {name} must have a boolean for each {unit}")
        columns[name] = column.detach().to(before.device, before.dtype)
    return columns


def _hooks_of(entry: Entry, config: Any) -> dict[str, Callable[..., Any]]:
    label = f"run.callbacks: {entry}"
    callback = entry.value if isinstance(entry, PythonObject) else load_here(label, entry)
    if inspect.isclass(callback):
        parameters = inspect.signature(callback).parameters
        arguments = {
            name: x for name, x in {"user": config.user, "config": config}.items() if name in parameters
        }
        with _naming_errors(label, UserError):
            callback = callback(**arguments)
    hooks = {name: getattr(callback, name) for name in _HOOKS if hasattr(callback, name)}
    unknown = [name for name in dir(callback) if name.startswith("on_") and name not in _HOOKS]
    if not hooks or any(callable(getattr(callback, name)) for name in unknown):
        forms = ", ".join(f"{name}({', '.join(parameters)})" for name, parameters in _HOOKS.items())
        raise UserError(
            f"{label}{''.join(f' has {x}' for x in unknown[:1])}: a callback's methods are {forms}"
        )
    if ("state_dict" in hooks) != ("load_state_dict" in hooks):
        raise UserError(f"{label} needs both state_dict and load_state_dict, or neither")
    for name, hook in hooks.items():
        try:
            inspect.signature(hook).bind(*_HOOKS[name])
        except TypeError as error:
            raise UserError(f"{label}: {name} must take ({', '.join(_HOOKS[name])}): {error}") from None
    return hooks


def _as_json(state: Any, name: str) -> str:
    batches: deque[Batch] = deque()

    def stored(value: Any) -> dict[str, str]:
        if not isinstance(value, Batch):
            raise TypeError(f"it holds a {type(value).__name__}")
        batches.append(value)
        return {_STORED_BATCH: stored_batch(value)}

    try:
        text = json.dumps(state, default=stored)
        again = json.loads(
            text, object_hook=lambda each: batches.popleft() if _STORED_BATCH in each else each
        )
        if again != state and repr(again) != repr(state):  # NaN equals nothing
            raise ValueError("it would come back changed")
    except (TypeError, ValueError) as error:
        raise UserError(
            f"{name}.state_dict must return numbers, texts, batches, lists and dicts "
            f"with texts as keys: {error}"
        ) from None
    return text


def _with_batches(stored: dict[str, Any]) -> Any:
    return restored_batch(stored[_STORED_BATCH]) if _STORED_BATCH in stored else stored


def as_numbers(metrics: Mapping[str, Any]) -> dict[str, float]:
    """A user's metrics, of which some may be tensors."""
    if "step" in metrics:
        raise UserError("the metric step is the run's own; use another name")
    numbers = {}
    for name, value in metrics.items():
        if not isinstance(name, str):
            raise UserError(f"a metric's name must be a text, not {name!r:.80}")
        try:
            numbers[name] = value if type(value) is int else float(value)
        except (TypeError, ValueError, RuntimeError):
            raise UserError(f"the metric {name} must be one number, not {value!r:.80}") from None
    return numbers
