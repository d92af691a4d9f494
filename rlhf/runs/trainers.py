"""The trainer's verbs, as a loop uses them within one step."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from rlhf import console
from rlhf.runs.step import Step
from workers.batch import Batch, Columns, Loss
from workers.spec import Update
from workers.training.group import TrainerGroup


@dataclass(frozen=True)
class Trainers:
    """The models on the trainer ranks, by role. Each call waits, and counts in the step's metrics."""

    ranks: TrainerGroup
    step: Step
    temperature: float = 1.0  # of all log-probs

    def forward(self, role: str, batch: Batch, outputs: Sequence[str], top_k: int = 0) -> Columns:
        """These of the role's outputs, such as `logprobs` or `values`, for each of the batch's tokens."""
        self.step.give_up_if_asked()
        with (
            self.step.timed(f"forward_{role}"),
            console.progress(f"Running the {role}", self.ranks.share_done),
        ):
            return self.ranks.forward(role, batch, self.temperature, outputs, top_k).result()

    def forward_backward(self, role: str, batch: Batch, loss: Loss) -> dict[str, float]:
        """Add the gradient of the loss over the batch to the role's gradient. Returns the loss's metrics."""
        self.step.give_up_if_asked()
        with self.step.timed(f"train_{role}"):
            return self.ranks.forward_backward(role, batch, loss, self.temperature).result()

    def optim_step(self, role: str, lr: float) -> Update:
        """Update the role's weights with its gradient, unless that is not finite."""
        step = self.step
        had_changed, step.has_changed_weights = step.has_changed_weights, True  # if this is interrupted
        with step.timed(f"train_{role}"):
            update = self.ranks.optim_step(role, lr).result()
        step.has_changed_weights = had_changed or math.isfinite(update.grad_norm)
        step.record_update(role, lr, update)
        return update

    def share_done(self) -> float:
        """How far the step's updates have come, from 0 to 1."""
        updates = self.ranks.spec.step_updates * len(self.ranks.trained_roles)
        return (len(self.step.applied) + self.ranks.share_done()) / updates
