"""A user's own advantage function or loss: loading it from `file.py:name`, and holding it to its contract."""

import inspect
import sys
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

import cloudpickle
import torch
from torch import Tensor

from models.errors import UserError
from rlhf.config.algorithm import AlgorithmSettings
from workers.batch import Batch


@dataclass(frozen=True)
class _Plugin:
    label: str
    function: Callable[..., Any]

    def _tensor(self, value: Any, what: str, lengths: dict[str, int]) -> Tensor:
        if isinstance(value, Tensor) and value.dim() == 1 and len(value) in lengths.values():
            return value
        wanted = " or ".join(f"each {unit} ({length})" for unit, length in lengths.items())
        got = f"shape {tuple(value.shape)}" if isinstance(value, Tensor) else type(value).__name__
        raise UserError(
            f"{self.label} must return {what} as a tensor with one entry for {wanted}, not {got}."
        )


class PluginEstimator(_Plugin):
    def __call__(self, batch: Batch, settings: AlgorithmSettings) -> Tensor | tuple[Tensor, Tensor]:
        result = self.function(batch, settings)
        if settings.needs_critic != (isinstance(result, tuple) and len(result) == 2):
            raise UserError(
                f"{self.label} must return (advantages, returns) if algorithm.advantage_needs has `critic`, "
                "and the advantages alone if not."
            )
        if settings.needs_critic:
            return self._checked(result[0], "advantages", batch), self._checked(result[1], "returns", batch)
        return self._checked(result, "advantages", batch)

    def _checked(self, value: Any, what: str, batch: Batch) -> Tensor:
        tensor = self._tensor(value, what, {"response": len(batch), "token": len(batch.response_ids)})
        if not tensor.isfinite().all():
            raise UserError(f"{self.label} returned {what} that are NaN or infinite.")
        return tensor.detach().clone()  # it may be one of the batch's columns, and whitening works in place


class PluginSurrogate(_Plugin):
    def __call__(
        self, logprobs: Tensor, old: Tensor, batch: Batch, settings: AlgorithmSettings
    ) -> tuple[Tensor, Tensor]:
        result = self.function(logprobs, old, batch, settings)
        is_pair = isinstance(result, tuple) and len(result) == 2
        losses, clipped = result if is_pair else (result, torch.zeros_like(batch["mask"]))
        tokens = {"token": len(logprobs)}
        losses = self._tensor(losses, "losses", tokens)
        if logprobs.requires_grad and not losses.requires_grad:
            raise UserError(f"{self.label} returned losses that have no gradient with respect to logprobs.")
        return losses, self._tensor(clipped, "what was clipped", tokens)


def load_estimator(spec: str) -> PluginEstimator:
    label = f"algorithm.advantage={spec}"
    return PluginEstimator(label, _load(label, spec, ("batch", "settings")))


def load_surrogate(spec: str) -> PluginSurrogate:
    label = f"algorithm.loss={spec}"
    function = _load(label, spec, ("logprobs", "old_logprobs", "batch", "settings"))
    try:
        cloudpickle.dumps(function)
    except Exception as error:
        raise UserError(f"{label} uses something that cannot be sent to the workers: {error}") from error
    return PluginSurrogate(label, function)


def _load(label: str, spec: str, parameters: tuple[str, ...]) -> Callable[..., Any]:
    file, _, name = spec.rpartition(":")
    path = Path(file).expanduser().resolve()
    if not path.is_file():
        raise UserError(f"{label}: there is no file {path}.")
    try:
        function = getattr(_run(path), name, None)
    except (Exception, SystemExit) as error:
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame[0] == str(path)]
        where = f" at line {lines[-1]}" if lines else ""
        raise UserError(f"{label}: loading {path} failed{where}: {type(error).__name__}: {error}") from error
    if not callable(function):
        raise UserError(f"{label}: {path} has no function named {name}.")
    try:
        inspect.signature(function).bind(*parameters)
    except (TypeError, ValueError) as error:
        raise UserError(f"{label}: {name} must take ({', '.join(parameters)}): {error}.") from error
    return function


def _run(path: Path) -> ModuleType:
    """Run the file, then forget it and the files it imported from beside it.

    cloudpickle sends by value what it cannot find in `sys.modules`, so the workers need none of these files.
    """
    module = ModuleType("rlhf_algorithm_plugin")
    module.__file__ = str(path)
    known = set(sys.modules)
    sys.modules[module.__name__] = module  # dataclasses look for their module there
    sys.path.insert(0, str(path.parent))
    try:
        exec(compile(path.read_bytes(), path, "exec"), vars(module))
    finally:
        beside = {name for name in set(sys.modules) - known if _is_in(path.parent, name)}
        beside.add(module.__name__)
        for name in [name for name in sys.modules if name.partition(".")[0] in beside]:
            del sys.modules[name]
        sys.path.remove(str(path.parent))
    return module


def _is_in(folder: Path, name: str) -> bool:
    found = getattr(sys.modules[name], "__dict__", {})  # lazy modules answer getattr by importing more
    return found.get("__file__") == f"{folder / name}.py" or str(folder / name) in found.get("__path__", ())
