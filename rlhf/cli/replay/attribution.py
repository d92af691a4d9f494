"""Each token's share of an update's gradient.

The gradient G is a sum of one term for each token: the loss's slope by the token's outputs, times the
gradient of those outputs. A term's projection on G is therefore that slope times the rate at which the
outputs change as the weights move along G. A few forward passes measure that for all tokens, in any layout.
"""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from rlhf.runs.trainers import Trainers
from workers.batch import Batch, Columns, Loss

# How far the outputs are moved: well above the dtype's rounding, and still nearly on a line.
_CHANGE = {"float32": 0.002, "bfloat16": 0.1}


class Attribution(NamedTuple):
    """Of one update."""

    role: str
    batch: Batch
    projections: Tensor  # (tokens,) of each token's term on the gradient. They add up to the gradient's norm
    squared_norms: dict[str, float]  # of the gradient, by the tensor's name


@dataclass(frozen=True)
class AttributingTrainers(Trainers):
    """Trainers that take each gradient apart before they compute it for its update."""

    found: list[Attribution] = field(default_factory=list)

    def forward_backward(self, role: str, batch: Batch, loss: Loss) -> dict[str, float]:
        super().forward_backward(role, batch, loss)
        squared_norms = self.ranks.probe(role).result()
        outputs = self._outputs_at(0.0, role, batch)
        slopes, norm = _slopes(loss, outputs, batch), math.sqrt(sum(squared_norms.values()))
        if not math.isfinite(
            norm
        ):  # there is no direction, so the tokens that are not finite share the blame
            blamed = {
                name: (~(x * outputs[name].where(x != 0, 0)).isfinite()).float() for name, x in slopes.items()
            }
            projections = _by_token(blamed, batch)
        elif norm and any(each.any() for each in slopes.values()):
            rates = self._rates(role, batch, outputs, slopes, norm)
            projections = _by_token({name: slopes[name] * rates[name] / norm for name in slopes}, batch)
        else:
            projections = torch.zeros(len(batch.response_ids))
        self.ranks.move_probe(role, None).result()
        self.found.append(Attribution(role, batch, projections, squared_norms))
        return super().forward_backward(role, batch, loss)

    def _rates(self, role: str, batch: Batch, outputs: Columns, slopes: Columns, norm: float) -> Columns:
        """How fast each output changes, as the weights move by the gradient."""

        def changes(distance: float) -> Columns:
            moved = self._outputs_at(distance, role, batch)
            return {name: (moved[name] - outputs[name]).where(x != 0, 0) for name, x in slopes.items()}

        wanted, total = _CHANGE[self.ranks.dtype], sum(float(each.abs().sum()) for each in slopes.values())
        # At this distance the outputs change by at least `wanted`, and by more where their terms cancel.
        distance = wanted * total / norm**2
        for _ in range(4):
            ahead = changes(distance)
            size = math.sqrt(
                sum(float((slopes[name].abs() * x**2).sum()) for name, x in ahead.items()) / total
            )
            if size < 2 * wanted:
                break
            distance *= wanted / size
        else:
            ahead = changes(distance)
        behind = changes(-distance)
        return {name: _smooth(ahead[name], -behind[name]) / distance for name in slopes}

    def _outputs_at(self, distance: float, role: str, batch: Batch) -> Columns:
        self.ranks.move_probe(role, distance).result()
        return self.forward(role, batch, ())


def _slopes(loss: Loss, outputs: Columns, batch: Batch) -> Columns:
    """The loss's gradient by each of the model's outputs."""
    leaves = {name: each.clone().requires_grad_() for name, each in outputs.items()}
    slopes = torch.autograd.grad(loss(leaves, batch)[0], list(leaves.values()), materialize_grads=True)
    return dict(zip(leaves, slopes, strict=True))


def _smooth(ahead: Tensor, behind: Tensor) -> Tensor:
    """The mean of two one-sided differences. Where one has a jump, as when a router switches, the other."""
    smaller = ahead.where(ahead.abs() < behind.abs(), behind)
    has_jump = (ahead - behind).abs() > 4 * smaller.abs() + (ahead - behind).abs().mean()
    return smaller.where(has_jump, (ahead + behind) / 2)


def _by_token(columns: Columns, batch: Batch) -> Tensor:
    """Their sum for each token. A response's `scores` count for its last token."""
    total = torch.zeros(len(batch.response_ids))
    for name, column in columns.items():
        if name == "scores":
            total.index_add_(0, batch.response_lengths.cumsum(0) - 1, column)
        else:
            total += column.view(len(total), -1).sum(1)
    return total
