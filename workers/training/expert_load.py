"""How an update's tokens were spread over the experts."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from models.llama.router import Router
from workers.training.model import MegatronModel


@contextmanager
def measuring_experts(model: MegatronModel) -> Iterator[dict[str, float]]:
    """Every rank must enter. Afterwards the first has the metrics of the passes within, over all ranks."""
    metrics: dict[str, float] = {}
    if not model.experts:
        yield metrics
        return
    routers = [each for stage in model.stages for each in stage.modules() if isinstance(each, Router)]
    layers, count = model.experts.layers, model.experts.count
    tallies = torch.zeros(len(layers), count + 2, dtype=torch.long, device=model.device)
    for router in routers:
        router.tally = tallies[layers.index(router.layer)]
    try:
        yield metrics
    finally:
        for router in routers:
            router.tally = None
    torch.distributed.all_reduce(tallies)
    loads, replayed, differing = tallies.cpu().double().split([count, 1, 1], 1)
    if torch.distributed.get_rank() == 0 and loads.any():
        metrics["max_expert_load"] = float((loads.amax(1) / loads.mean(1)).mean())
        metrics["idle_experts"] = float((loads == 0).double().mean())
        if replayed.any():
            metrics["route_mismatch"] = float((differing / replayed).mean())
