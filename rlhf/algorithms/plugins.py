"""A user's own advantage function or loss, held to its contract.

An advantage function runs in the controller. A loss needs autograd, so it is sent to the trainers.
"""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import cloudpickle
import torch
from torch import Tensor

from models.errors import UserError
from rlhf.algorithms.advantages import Estimator, Log
from rlhf.algorithms.losses import Surrogate
from rlhf.config.algorithm import AlgorithmSettings
from rlhf.plugins.loading import load_here
from workers.batch import Batch, Columns


@dataclass(frozen=True)
class Plugin:
    label: str
    function: Callable[..., Any]
    asked: set[str]  # the optional parameters that it has
    user: dict[str, Any]

    def __call__(self, *arguments: Any, **offered: Any) -> Any:
        offered["user"] = self.user
        return self.function(*arguments, **{name: offered[name] for name in self.asked})

    def data_columns(self, batch: Batch) -> dict[str, list[Any]]:
        """Each column of the data with an entry for each response, if the function asks for them."""
        rows = [(each and each.prompt.columns) or {} for each in batch.episodes if "columns" in self.asked]
        names = dict.fromkeys(name for row in rows for name in row)
        return {name: [row.get(name) for row in rows] for name in names}

    def tensor(self, value: Any, what: str, **lengths: int) -> Tensor:
        """A value that it has returned, if that has one of these lengths."""
        if isinstance(value, Tensor) and value.dim() == 1 and len(value) in lengths.values():
            return value
        wanted = " or ".join(f"each {unit} ({length})" for unit, length in lengths.items())
        got = f"shape {tuple(value.shape)}" if isinstance(value, Tensor) else type(value).__name__
        raise UserError(
            f"{self.label} must return {what} as a tensor with one entry for {wanted}, not {got}."
        )


def load_estimator(spec: str, user: dict[str, Any]) -> Estimator:
    plugin = _load("advantage", spec, user, ("batch", "settings"))

    def estimator(batch: Batch, settings: AlgorithmSettings, log: Log) -> Tensor | tuple[Tensor, Tensor]:
        def log_mean(name: str, value: Any) -> None:
            log({name: float(torch.as_tensor(value).double().mean())})

        def checked(value: Any, what: str) -> Tensor:
            if (
                not plugin.tensor(value, what, response=len(batch), token=len(batch.response_ids))
                .isfinite()
                .all()
            ):
                raise UserError(f"{plugin.label} returned {what} that are NaN or infinite.")
            return value.detach().clone()  # it may be a batch's column, and whitening works in place

        result = plugin(batch, settings, columns=plugin.data_columns(batch), log=log_mean)
        if settings.needs_critic != (isinstance(result, tuple) and len(result) == 2):
            raise UserError(
                f"{plugin.label} must return (advantages, returns) if algorithm.advantage_needs has "
                "`critic`, and the advantages alone if not."
            )
        if settings.needs_critic:
            return checked(result[0], "advantages"), checked(result[1], "returns")
        return checked(result, "advantages")

    return estimator


def load_loss(spec: str, user: dict[str, Any]) -> Plugin:
    plugin = _load(
        "loss", spec, user, ("logprobs", "old_logprobs", "batch", "settings"), "entropy", "logprobs_at"
    )
    try:
        cloudpickle.dumps(plugin)
    except Exception as error:
        raise UserError(
            f"{plugin.label} uses something that cannot be sent to the workers: {error}"
        ) from error
    return plugin


def as_surrogate(plugin: Plugin, update: Batch) -> tuple[Batch, Surrogate]:
    """Workers have no episodes, so the loss brings the data's columns, and finds a response's by `_row`."""
    columns = plugin.data_columns(update)

    def surrogate(
        logprobs: Tensor,
        old: Tensor,
        batch: Batch,
        settings: Any,
        outputs: Columns,
        entropy: Tensor,
        measures: Columns,
    ) -> tuple[Tensor, Tensor]:
        def log(name: str, values: Any) -> None:
            # One number for a micro-batch would depend on how the batch is divided.
            measures[name] = plugin.tensor(values, f"what it logs as {name}", token=len(logprobs))

        own = {name: [column[row] for row in batch["_row"].tolist()] for name, column in columns.items()}
        at = {name: outputs[key] for name in batch.per_token if (key := f"logprobs_at_{name}") in outputs}
        result = plugin(logprobs, old, batch, settings, columns=own, log=log, entropy=entropy, logprobs_at=at)
        is_pair = isinstance(result, tuple) and len(result) == 2
        losses, clipped = result if is_pair else (result, torch.zeros_like(batch["mask"]))
        if not plugin.tensor(losses, "losses", token=len(logprobs)).requires_grad and logprobs.requires_grad:
            raise UserError(f"{plugin.label} returned losses that have no gradient with respect to logprobs.")
        return losses, plugin.tensor(clipped, "what was clipped", token=len(logprobs))

    return update.with_per_response(_row=torch.arange(len(update))), surrogate


def _load(key: str, spec: str, user: dict[str, Any], parameters: tuple[str, ...], *more: str) -> Plugin:
    """The function must take the `parameters`. It may also take `columns`, `log`, `user` and `more`."""
    label, optional = f"algorithm.{key}={spec}", {"columns", "log", "user", *more}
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
    return Plugin(label, function, asked, user)
