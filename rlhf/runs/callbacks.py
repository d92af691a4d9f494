"""A user's callbacks. They run in the controller, and each has any of the methods in `_HOOKS`."""

import inspect
import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch

from models.errors import UserError
from rlhf.config.given import Given
from rlhf.config.schemas import BaseConfig
from rlhf.data.prompts import Prompt
from rlhf.plugins.loading import load_here
from rlhf.runs.step import Step
from workers.batch import Batch

_HOOKS = {  # with their parameters
    "keep_prompt": ("prompt",),
    "on_batch": ("step", "prompts", "batch"),
    "on_step_end": ("step",),
    "state_dict": (),
    "load_state_dict": ("state",),
}
_OF_ROLLOUTS = ("keep_prompt", "on_batch")
_MADE_LATER = (
    *("values", "ref_logprobs", "old_logprobs", "teacher_logprobs"),
    *("token_rewards", "advantages", "returns", "weight"),
)


@dataclass(frozen=True)
class StepView:
    """What a callback gets of a step."""

    number: int
    metrics: dict[str, float]  # what is added here is logged
    stop: Callable[[], None]  # makes this step the run's last


class Callbacks:
    def __init__(self, config: BaseConfig | None = None) -> None:
        self._hooks: dict[str, dict[str, Callable[..., Any]]] = {}  # by each callback's name
        for entry in config.run.callback_entries if config else ():
            name = entry.rpartition(":")[2]
            while name in self._hooks:
                name += "'"
            self._hooks[name] = _hooks_of(entry, config)
        self._first_states = self.states()

    def __contains__(self, name: str | None) -> bool:
        return name in self._hooks

    def refuse_rollout_hooks(self, reason: str) -> None:
        for hook in _OF_ROLLOUTS:
            for name, _ in self._having(hook):
                raise UserError(f"the callback {name} has {hook}, which would never be called: {reason}")

    def keeps(self, prompt: Prompt) -> bool:
        return all((kept := keep(prompt)) is None or kept for _, keep in self._having("keep_prompt"))

    def keeps_any(self, prompts: Iterable[Prompt]) -> bool:
        return any(map(self.keeps, prompts))

    def on_batch(self, step: Step, prompts: list[Prompt], batch: Batch) -> tuple[list[Prompt], Batch]:
        """The batch as the callbacks leave it, and the prompts that it still has."""
        for name, hook in self._having("on_batch"):
            batch = batch.with_per_response(prompt=batch.group)
            changed = hook(_view(step, name), list(prompts), batch)
            if changed is None:
                continue
            if not isinstance(changed, Batch) or not all(
                map(changed.__contains__, [*batch.per_token, *batch.per_response])
            ):
                raise UserError(f"{name}.on_batch must return None, or the batch with all its columns")
            for column in filter(changed.__contains__, _MADE_LATER):
                raise UserError(
                    f"{name}.on_batch: the step makes the column {column} itself; use another name"
                )
            if "mask" in changed and ("mask" not in changed.per_token or changed["mask"].dtype != torch.bool):
                raise UserError(f"{name}.on_batch: the column mask must have a boolean for each token")
            index_of = dict(zip(changed.group.tolist(), changed["prompt"].tolist(), strict=True))
            prompts, batch = [prompts[index_of[group]] for group in sorted(index_of)], changed
        step.metrics |= as_numbers(step.metrics)
        return prompts, batch

    def on_step_end(self, step: Step) -> None:
        for name, hook in self._having("on_step_end"):
            hook(_view(step, name))
        step.metrics |= as_numbers(step.metrics)

    def states(self) -> dict[str, str]:
        """Each callback's state, as JSON."""
        return {name: _as_json(state_dict(), name) for name, state_dict in self._having("state_dict")}

    def restore(self, states: dict[str, str]) -> None:
        """A callback that is not among these goes back to how it began."""
        for name, load in self._having("load_state_dict"):
            load(json.loads(states.get(name, self._first_states[name])))

    def _having(self, hook: str) -> Iterator[tuple[str, Callable[..., Any]]]:
        return ((name, hooks[hook]) for name, hooks in self._hooks.items() if hook in hooks)


def _view(step: Step, name: str) -> StepView:
    return StepView(step.number, step.metrics, lambda: setattr(step, "stopped_by", name))


def _hooks_of(entry: str, config: Any) -> dict[str, Callable[..., Any]]:
    label = f"run.callbacks: {entry}"
    callback, folder = (entry.value, None) if isinstance(entry, Given) else load_here(label, entry)
    importable = folder.importable if folder else nullcontext
    if inspect.isclass(callback):
        parameters = inspect.signature(callback).parameters
        arguments = {
            name: x for name, x in {"user": config.user, "config": config}.items() if name in parameters
        }
        _require_taking(callback, (), arguments, f"{label} may take `user` and `config`, and nothing else")
        with importable():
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
        _require_taking(hook, _HOOKS[name], {}, f"{label}: {name} must take ({', '.join(_HOOKS[name])})")
    # `keep_prompt` is called too often for that, and from another thread too.
    return {
        name: folder.importable()(x) if folder and name != "keep_prompt" else x for name, x in hooks.items()
    }


def _require_taking(function: Callable, placed: Sequence[str], named: dict[str, Any], message: str) -> None:
    try:
        inspect.signature(function).bind(*placed, **named)
    except TypeError as error:
        raise UserError(f"{message}: {error}") from None


def _as_json(state: Any, name: str) -> str:
    try:
        text = json.dumps(state)
        if (again := json.loads(text)) != state and repr(again) != repr(state):  # NaN equals nothing
            raise ValueError("it would come back changed")
    except (TypeError, ValueError) as error:
        raise UserError(
            f"{name}.state_dict must return numbers, texts, lists and dicts with texts as keys: {error}"
        ) from None
    return text


def as_numbers(metrics: Mapping[str, Any]) -> dict[str, float]:
    """A user's metrics, of which some may be tensors."""
    if "step" in metrics:
        raise UserError("the metric step is the run's own; use another name")
    numbers = {}
    for name, value in metrics.items():
        try:
            numbers[name] = value if type(value) is int else float(value)
        except (TypeError, ValueError, RuntimeError):
            raise UserError(f"the metric {name} must be one number, not {value!r:.80}") from None
    return numbers
