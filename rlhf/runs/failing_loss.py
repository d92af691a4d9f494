"""An exception in a loss would end every worker, and with them the steps since the last checkpoint."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from models.errors import RunStopped, UserError
from rlhf.plugins.loading import users_traceback
from workers.batch import Batch, Loss
from workers.cluster.actors import is_out_of_memory


@dataclass(frozen=True)
class LossFailure:
    """It comes back from the workers among the names of an update's metrics."""

    text: str
    is_a_mistake: bool  # a `UserError`, whose message says it all

    def error(self, role: str) -> Exception:
        return (
            UserError(self.text)
            if self.is_a_mistake
            else RunStopped(f"the {role}'s loss raised:\n{self.text}")
        )


@dataclass(frozen=True)
class Guarded:
    """The loss, or NaN where it raises. All ranks then skip the update together."""

    loss: Loss

    def __call__(self, outputs: Mapping[str, Tensor], batch: Batch) -> tuple[Tensor, dict[Any, Tensor]]:
        try:
            value, metrics = self.loss(outputs, batch)
            return value.reshape(()), {name: torch.as_tensor(x).reshape(()) for name, x in metrics.items()}
        except (Exception, SystemExit) as error:
            if is_out_of_memory(repr(error)):  # on this rank alone, which may be one that reports no metrics
                raise
            is_a_mistake = isinstance(error, UserError)
            failure = LossFailure(str(error) if is_a_mistake else users_traceback(error), is_a_mistake)
        return next(iter(outputs.values())).sum() * math.nan, {failure: torch.ones(())}
