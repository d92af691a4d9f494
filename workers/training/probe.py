"""Looking at a gradient without applying it: its norm by tensor, and the model a little way along it."""

from collections import defaultdict

import torch

from models.files.adapters import stochastically_rounded
from workers.training.optimizer import Optimizer


class GradientProbe:
    """Takes the optimizer's gradient, and keeps it in host memory with this rank's share of the weights."""

    @torch.no_grad()
    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = optimizer
        self.squared_norms: dict[str, float] = defaultdict(float)  # this rank's share, by the tensor's name
        with optimizer.summed_gradients():
            for piece, _, values in optimizer.blocks("gradient"):
                if piece.span.owner:
                    self.squared_norms[piece.name] += float(torch.linalg.vector_norm(values)) ** 2
            self._kept = [
                (parameter.dtype, master, master.to("cpu", copy=True), gradient.to("cpu", copy=True))
                for parameter, master in optimizer.masters.items()
                if (gradient := master.grad) is not None
            ]

    @torch.no_grad()
    def move(self, distance: float) -> None:
        """Set the weights to their start plus `distance` times the gradient. 0 restores them exactly."""
        with self._optimizer.resident():
            for dtype, master, weights, gradient in self._kept:
                master.copy_(weights)
                if distance:
                    moved = master.to(dtype).float().add(gradient.to(master.device), alpha=distance)
                    master.copy_(stochastically_rounded(moved, dtype))
            self._optimizer.adopt(self._optimizer.updates)
