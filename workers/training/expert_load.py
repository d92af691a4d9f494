"""How an update's tokens were spread over the experts."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from workers.training.model import MegatronModel


class ExpertLoad:
    """Counts the tokens of an update's backward passes. It does nothing for a dense model."""

    def __init__(self, model: MegatronModel) -> None:
        self._model = model
        self._tallies: Tensor | None = None  # (layers, experts + 2), each row as `Router.tally`

    @contextmanager
    def counting(self) -> Iterator[None]:
        if experts := self._model.experts:
            if self._tallies is None:
                shape = len(experts.layers), experts.count + 2
                self._tallies = torch.zeros(shape, dtype=torch.long, device=self._model.device)
            for router in self._model.routers:
                router.tally = self._tallies[experts.layers.index(router.layer)]
        try:
            yield
        finally:
            for router in self._model.routers:
                router.tally = None

    def take(self) -> dict[str, float]:
        """On the first rank, the metrics of all ranks' counts, which start again. Every rank must call it."""
        tallies, self._tallies = self._tallies, None
        if tallies is None:
            return {}
        torch.distributed.all_reduce(tallies)
        loads, replayed, differing = tallies.cpu().double().tensor_split([-2, -1], 1)
        if torch.distributed.get_rank() or not loads.any():
            return {}
        metrics = {
            "max_expert_load": float((loads.amax(1) / loads.mean(1)).mean()),
            "idle_experts": float((loads == 0).double().mean()),
        }
        return metrics | ({"route_mismatch": float((differing / replayed).mean())} if replayed.any() else {})
