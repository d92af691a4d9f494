"""A user's own advantage function or loss, held to its contract.

An advantage function runs in the controller. A loss needs autograd, so it is sent to the trainers.
"""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import cloudpickle
import torch
from torch import Tensor

from models.errors import UserError
from rlhf.config.algorithm import AlgorithmSettings
from rlhf.data.columns import Row
from rlhf.data.prompts import Prompt
from rlhf.plugins.loading import load_here
from workers.batch import Batch, Columns

_OPTIONAL = frozenset({"columns", "log", "user"})


@dataclass(frozen=True)
class _Plugin:
    label: str
    function: Callable[..., Any]
    asked: frozenset[str]  # the optional parameters that it has
    user: dict[str, Any]
    rows: Sequence[Row] = ()  # the data's columns for each of the step's prompts

    def knowing(self, prompts: Sequence[Prompt]) -> Self:
        return replace(self, rows=[each.columns or {} for each in prompts] if "columns" in self.asked else ())

    def _extras(self, batch: Batch, **offered: Any) -> dict[str, Any]:
        if "columns" in self.asked:
            own = [self.rows[index] for index in batch["prompt"].tolist()]
            names = dict.fromkeys(name for row in self.rows for name in row)
            offered["columns"] = {name: [row.get(name) for row in own] for name in names}
        return {name: value for name, value in (offered | {"user": self.user}).items() if name in self.asked}

    def _tensor(self, value: Any, what: str, lengths: dict[str, int]) -> Tensor:
        if isinstance(value, Tensor) and value.dim() == 1 and len(value) in lengths.values():
            return value
        wanted = " or ".join(f"each {unit} ({length})" for unit, length in lengths.items())
        got = f"shape {tuple(value.shape)}" if isinstance(value, Tensor) else type(value).__name__
        raise UserError(
            f"{self.label} must return {what} as a tensor with one entry for {wanted}, not {got}."
        )


class PluginEstimator(_Plugin):
    def __call__(
        self, batch: Batch, settings: AlgorithmSettings, metrics: dict[str, float]
    ) -> Tensor | tuple[Tensor, Tensor]:
        """`metrics` receives what it logs."""

        def log(name: str, value: Any) -> None:
            metrics[name] = float(torch.as_tensor(value).double().mean())

        result = self.function(batch, settings, **self._extras(batch, log=log))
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
        self,
        logprobs: Tensor,
        old: Tensor,
        batch: Batch,
        settings: AlgorithmSettings,
        entropy: Tensor,
        measures: Columns,
    ) -> tuple[Tensor, Tensor]:
        """`measures` receives what it logs."""
        tokens = {"token": len(logprobs)}

        def log(name: str, values: Any) -> None:
            # One number for a micro-batch would depend on how the batch is divided.
            measures[name] = self._tensor(values, f"what it logs as {name}", tokens)

        result = self.function(
            logprobs, old, batch, settings, **self._extras(batch, log=log, entropy=entropy)
        )
        is_pair = isinstance(result, tuple) and len(result) == 2
        losses, clipped = result if is_pair else (result, torch.zeros_like(batch["mask"]))
        losses = self._tensor(losses, "losses", tokens)
        if logprobs.requires_grad and not losses.requires_grad:
            raise UserError(f"{self.label} returned losses that have no gradient with respect to logprobs.")
        return losses, self._tensor(clipped, "what was clipped", tokens)


def load_estimator(spec: str, user: dict[str, Any]) -> PluginEstimator:
    label = f"algorithm.advantage={spec}"
    function, asked = _load(label, spec, ("batch", "settings"), _OPTIONAL)
    return PluginEstimator(label, function, asked, user)


def load_surrogate(spec: str, user: dict[str, Any]) -> PluginSurrogate:
    label = f"algorithm.loss={spec}"
    function, asked = _load(
        label, spec, ("logprobs", "old_logprobs", "batch", "settings"), _OPTIONAL | {"entropy"}
    )
    try:
        cloudpickle.dumps(function)
    except Exception as error:
        raise UserError(f"{label} uses something that cannot be sent to the workers: {error}") from error
    return PluginSurrogate(label, function, asked, user)


def _load(
    label: str, spec: str, parameters: tuple[str, ...], optional: frozenset[str]
) -> tuple[Callable[..., Any], frozenset[str]]:
    """The function, and those of the `optional` parameters that it has."""
    function = load_here(label, spec)
    try:
        signature = inspect.signature(function)
        asked = optional.intersection(list(signature.parameters)[len(parameters) :])
        signature.bind(*parameters, **dict.fromkeys(asked))
    except (TypeError, ValueError) as error:
        raise UserError(
            f"{label}: {spec.rpartition(':')[2]} must take ({', '.join(parameters)}), and then any of "
            f"{', '.join(sorted(optional))}: {error}."
        ) from error
    return function, asked
