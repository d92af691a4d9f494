"""A user's own advantage function or loss, held to its contract.

An advantage function runs in the controller. A loss needs autograd, so it is sent to the trainers.
"""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cloudpickle
import torch
from torch import Tensor

from models.errors import UserError
from rlhf.config.algorithm import AlgorithmSettings
from rlhf.plugins.loading import Folder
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
    function, folder = _load(label, spec, ("batch", "settings"))
    return PluginEstimator(label, folder.importable()(function))  # it may import more when it is called


def load_surrogate(spec: str) -> PluginSurrogate:
    label = f"algorithm.loss={spec}"
    function, _ = _load(label, spec, ("logprobs", "old_logprobs", "batch", "settings"))
    try:
        cloudpickle.dumps(function)
    except Exception as error:
        raise UserError(f"{label} uses something that cannot be sent to the workers: {error}") from error
    return PluginSurrogate(label, function)


def _load(label: str, spec: str, parameters: tuple[str, ...]) -> tuple[Callable[..., Any], Folder]:
    file, _, name = spec.rpartition(":")
    folder = Folder(Path(file).expanduser().resolve().parent)
    try:
        with folder.importable():
            function, _ = folder.load(file, [name])
    except UserError as error:
        raise UserError(f"{label}: {error}") from None
    try:
        inspect.signature(function).bind(*parameters)
    except (TypeError, ValueError) as error:
        raise UserError(f"{label}: {name} must take ({', '.join(parameters)}): {error}.") from error
    return function, folder
