"""One rank's real modules on the meta device, built without any process group."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any
from unittest.mock import patch

import torch
from megatron.core import parallel_state
from torch import nn
from torch.overrides import TorchFunctionMode
from transformers import AutoModelForSequenceClassification

from models.families import experts_of
from models.parallel.stage import parallel_config
from models.registry import stage_class
from workers.settings import ParallelSettings
from workers.spec import Role


def parameters_of(
    role: Role, layout: ParallelSettings, tp_rank: int, pp_rank: int
) -> list[list[nn.Parameter]]:
    """Those of each of the rank's chunks, in order. An adapter has frozen the rest.

    Of each layer's experts there is only one, since they are all alike.
    """
    experts = experts_of(role.config)
    with (
        _as_rank(layout, tp_rank, pp_rank, experts.count if experts else 1),
        torch.device("meta"),
        _StayOnMeta(),
        warnings.catch_warnings(action="ignore"),
    ):
        if role.head == "classifier":
            return [list(AutoModelForSequenceClassification.from_config(role.config).parameters())]
        parallel = parallel_config(role.config, torch.float32, layout.sequence)
        parallel.use_cpu_initialization = True  # or Megatron would ask CUDA for its device
        stages = [
            stage_class(role.config)(role.config, parallel, role.head, chunk)
            for chunk in (range(layout.vpp) if layout.vpp > 1 else [None])
        ]
        if role.adapter:
            for stage in stages:
                stage.adapt(role.adapter)
        chunks = [list(stage.parameters()) for stage in stages]
        if role.vision and role.vision.trained and pp_rank == 0:
            from models.vision.tower import Tower  # slow to import

            chunks.append(list(Tower(role.vision, torch.float32).describe().parameters()))
        return chunks


@dataclass(frozen=True)
class _Group:
    members: int
    own: int = 0

    def size(self) -> int:
        return self.members

    def rank(self) -> int:
        return self.own


@contextmanager
def _as_rank(layout: ParallelSettings, tp_rank: int, pp_rank: int, ep: int) -> Iterator[None]:
    """All that building a model asks of torch and of megatron-core 0.21."""
    state: dict[str, Any] = {
        "_TENSOR_MODEL_PARALLEL_GROUP": _Group(layout.tp, tp_rank),
        "_CONTEXT_PARALLEL_GROUP": _Group(1),
        "_EXPERT_MODEL_PARALLEL_GROUP": _Group(ep),
        "_DATA_PARALLEL_GROUP": _Group(1),
        "_MPU_PIPELINE_MODEL_PARALLEL_WORLD_SIZE": layout.pp,
        "_MPU_PIPELINE_MODEL_PARALLEL_RANK": pp_rank,
        "_VIRTUAL_PIPELINE_MODEL_PARALLEL_WORLD_SIZE": layout.vpp if layout.vpp > 1 else None,
    }
    answers: dict[str, Any] = {
        "is_initialized": lambda: True,
        "get_rank": lambda: 1,
        "all_reduce": lambda *_, **__: None,
    }
    with patch.multiple(parallel_state, **state), patch.multiple(torch.distributed, **answers):
        yield


class _StayOnMeta(TorchFunctionMode):
    """`torch.device("meta")` alone yields to a device that the code names."""

    def __torch_function__(self, function: Callable, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is torch.Tensor.to and args[0].is_meta:
            return args[0]
        return function(*args, **{**kwargs, "device": "meta"} if "device" in (kwargs or ()) else kwargs or {})
