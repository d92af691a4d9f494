"""A model that learns: Megatron's DDP around it, and its optimizer."""

import traceback
from collections import Counter, defaultdict
from collections.abc import Mapping
from contextlib import nullcontext
from functools import partial
from math import isfinite
from typing import Any

import torch
from megatron.core import parallel_state
from megatron.core.distributed import (
    DistributedDataParallel,
    DistributedDataParallelConfig,
    finalize_model_grads,
)
from torch import Tensor, nn

from models.errors import RunStopped, UserError
from models.parallel.shards import all_pieces, is_constant
from workers.batch import Batch, Columns, Loss
from workers.cluster.actors import is_out_of_memory
from workers.offload import return_freed_memory
from workers.spec import Role, Update
from workers.training.expert_balance import balance_for
from workers.training.expert_load import ExpertLoad
from workers.training.frozen_weights import weight_blocks
from workers.training.model import MegatronModel, weightless
from workers.training.optimizer import Optimizer

_MAX_TRACEBACK = 8000  # characters


class Trainer(MegatronModel):
    def _wrap(self, role: Role) -> list[nn.Module]:
        assert role.optimizer
        reduction = DistributedDataParallelConfig(
            use_distributed_optimizer=True,
            grad_reduce_in_fp32=True,
            overlap_grad_reduce=parallel_state.get_data_parallel_world_size(with_context_parallel=True) > 1,
            bucket_size=max(1, self.layout.bucket_bytes // 4),
        )
        chunks = [DistributedDataParallel(self.config, reduction, stage) for stage in self.stages]
        self._tower = self.tower and DistributedDataParallel(self.config, reduction, self.tower.module)
        self.config.finalize_model_grads_func = _finish_without_averaging
        return_freed_memory()  # the loaded weights, which DDP has copied into its buffer
        # Under an adapter they come from the base model, with all else that is frozen.
        constants = [] if role.adapter else weight_blocks(all_pieces(self.stages, is_constant))
        trained = [*chunks, self._tower] if self._tower else chunks
        self.optimizer = Optimizer(trained, role.optimizer, self.layout, constants)
        self._expert_load, self._balance = ExpertLoad(self), balance_for(self, role)
        self._metrics: Counter[str] = Counter()  # of the losses since the last step
        return chunks

    def forward_backward(self, batch: Batch, loss: Loss, temperature: float) -> dict[str, float] | Exception:
        """Add the loss's gradients to those for the next step. Returns this rank's share of its metrics.

        If the loss raises, the error is returned, since a rank that raises ends all workers.
        """
        with self._balance.training_on(batch):
            return self._backward(batch, loss, temperature)

    def _backward(self, batch: Batch, loss: Loss, temperature: float) -> dict[str, float] | Exception:
        self.optimizer.prepare_backward()
        # Only for an update: after a forward-only pass, megatron-core 0.21's pipeline schedules leave
        # `no_sync` open. Python closes it at any later time, which starts the gradients' reduction too early.
        no_syncs = [chunk.no_sync for chunk in self.chunks]
        self.config.no_sync_func = no_syncs if len(no_syncs) > 1 else no_syncs[0]
        errors: list[Exception] = []
        try:
            # A tower has a backward pass for each of the rank's images, if any, so its sum must wait for all.
            with self._expert_load.counting(), self._tower.no_sync() if self._tower else nullcontext():
                results = self._run(batch, partial(_guarded, loss, errors), temperature, forward_only=False)
        finally:
            self.config.no_sync_func = None
        if self._tower:
            self._tower.finish_grad_sync()
        if errors:
            return errors[0]
        sums: dict[str, Any] = defaultdict(float)
        for _, _, metrics in results:
            for name, value in metrics.items():
                sums[name] += value.double()
        own = {name: float(value) for name, value in sums.items()}
        self._metrics.update(own)
        return own

    def optim_step(self, lr: float, name: str) -> Update:
        """Apply the gradients. The metrics are this rank's share, with the experts' load under `name/`."""
        grad_norm = self.optimizer.step(lr)
        metrics, self._metrics = dict(self._metrics), Counter()
        of_experts = self._expert_load.take() | self._balance.finish(is_applied=isfinite(grad_norm))
        return Update(metrics | {f"{name}/{key}": x for key, x in of_experts.items()}, grad_norm)

    def discard_gradients(self) -> None:
        self.optimizer.discard_gradients()
        self._metrics.clear()
        self._expert_load.take()
        self._balance.finish(is_applied=False)


def _guarded(
    loss: Loss, errors: list[Exception], outputs: Mapping[str, Tensor], batch: Batch
) -> tuple[Tensor, Columns]:
    """The loss, or zero where it raises, so that the rank goes on to the collectives that its peers await."""
    try:
        value, metrics = loss(outputs, batch)
        return value.reshape(()), {name: torch.as_tensor(x).reshape(()) for name, x in metrics.items()}
    except UserError as error:
        errors.append(UserError(str(error)))
    except (Exception, SystemExit) as error:
        if is_out_of_memory(repr(error)):
            raise
        frames = error.__traceback__ and error.__traceback__.tb_next
        text = "".join(traceback.format_exception(type(error), error, frames)).rstrip()
        errors.append(RunStopped(text[-_MAX_TRACEBACK:]))
    return weightless(outputs, batch)


def _finish_without_averaging(chunks: list[nn.Module], token_count: Any, **groups: Any) -> None:
    finalize_model_grads(chunks, None, **groups)
