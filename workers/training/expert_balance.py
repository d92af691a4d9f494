"""Keeping a mixture's experts evenly loaded, by an auxiliary loss or by moving the routers' biases.

Both count the tokens of all micro-batches and ranks, so neither depends on how a batch is divided.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from statistics import fmean

import torch
from torch import Tensor

from models.families import balancing_of
from workers.batch import Batch
from workers.spec import Role
from workers.training.model import MegatronModel


class Balance:
    """This one does nothing. Every rank must call each method."""

    @contextmanager
    def training_on(self, batch: Batch) -> Iterator[None]:
        """Around a backward pass over this rank's share of a mini-batch."""
        yield

    def finish(self, is_applied: bool) -> dict[str, float]:
        """After the optimizer has applied the gradients or dropped them. Returns the first rank's metrics."""
        return {}


def balance_for(model: MegatronModel, role: Role) -> Balance:
    assert role.optimizer
    strength = balancing_of(role.config, role.optimizer.balance_experts, role.adapter is not None)
    if not (strength and model.experts):
        return Balance()
    return (_BiasUpdate if model.experts.groups else _AuxiliaryLoss)(model, strength)


class _AuxiliaryLoss(Balance):
    """The mean over the layers of: experts x the sum over them of load x mean score.

    Both factors are means over all tokens. Only the scores have a gradient, which is proportional to the
    loads. So a pass without gradients counts those first.

    transformers 5.17 pools all layers' tokens, which lets their imbalances cancel.
    """

    def __init__(self, model: MegatronModel, weight: float) -> None:
        assert model.experts
        self._model, self._experts, self._weight = model, model.experts, weight
        self._losses: list[Tensor] = []

    @contextmanager
    def training_on(self, batch: Batch) -> Iterator[None]:
        layers, count = self._experts.layers, self._experts.count
        sums = torch.zeros(2, len(layers), count, dtype=torch.float64, device=self._model.device)
        loads, score_sums = sums

        def add_up(layer: int, scores: Tensor, chosen: Tensor, counts: Tensor) -> None:
            _add_loads(loads[layers.index(layer)], chosen, counts)
            score_sums[layers.index(layer)] += (scores * counts[:, None]).sum(0)

        with _observing(self._model, add_up):
            self._model.forward(batch, 1.0)
        torch.distributed.all_reduce(sums)
        tokens = (loads[0].sum() / self._experts.chosen).clamp(min=1)
        slopes = loads * count / (len(layers) * tokens**2)  # of the loss, along one token's score
        self._losses.append((slopes * score_sums).sum())
        weighted = (self._weight * slopes).float()

        def add_gradient(layer: int, scores: Tensor, chosen: Tensor, counts: Tensor) -> None:
            if scores.requires_grad:
                scores.register_hook(lambda other: other + counts[:, None] * weighted[layers.index(layer)])

        with _observing(self._model, add_gradient):
            yield

    def finish(self, is_applied: bool) -> dict[str, float]:
        losses, self._losses = self._losses, []
        return {"aux_loss": fmean(map(float, losses))} if losses and not torch.distributed.get_rank() else {}


class _BiasUpdate(Balance):
    """DeepSeek-V3's: after a step, a bias falls if its expert had over the mean load, and rises if under."""

    def __init__(self, model: MegatronModel, rate: float) -> None:
        assert model.experts
        self._model, self._layers, self._rate = model, model.experts.layers, rate
        # Recomputation doubles a layer's counts, which changes no comparison with their mean.
        self._loads = torch.zeros(
            len(self._layers), model.experts.count, dtype=torch.long, device=model.device
        )

    @contextmanager
    def training_on(self, batch: Batch) -> Iterator[None]:
        def add_up(layer: int, scores: Tensor, chosen: Tensor, counts: Tensor) -> None:
            _add_loads(self._loads[self._layers.index(layer)], chosen, counts)

        with _observing(self._model, add_up):
            yield

    @torch.no_grad()
    def finish(self, is_applied: bool) -> dict[str, float]:
        if is_applied:
            torch.distributed.all_reduce(self._loads)
            signs = (self._loads.sum(1, keepdim=True) - self._loads * self._loads.shape[1]).sign()
            # A bias is in float32, where a parameter is its own master weight.
            for router in self._model.routers:
                router.bias.add_(signs[self._layers.index(router.layer)], alpha=self._rate)
        self._loads.zero_()
        return {}


@contextmanager
def _observing(
    model: MegatronModel, observer: Callable[[int, Tensor, Tensor, Tensor], None]
) -> Iterator[None]:
    for router in model.routers:
        router.observer = observer
    try:
        yield
    finally:
        for router in model.routers:
            router.observer = None


def _add_loads(loads: Tensor, chosen: Tensor, counts: Tensor) -> None:
    loads.index_add_(0, chosen.flatten(), counts[:, None].expand_as(chosen).flatten().to(loads.dtype))
