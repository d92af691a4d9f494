"""A model that learns: Megatron's DDP around it, and its optimizer."""

from collections import defaultdict
from typing import Any

from megatron.core import parallel_state
from megatron.core.distributed import (
    DistributedDataParallel,
    DistributedDataParallelConfig,
    finalize_model_grads,
)
from torch import nn

from workers.batch import Batch, Loss
from workers.offload import return_freed_memory
from workers.spec import Role, Update
from workers.training.model import MegatronModel
from workers.training.optimizer import Optimizer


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
        self.config.finalize_model_grads_func = _finish_without_averaging
        return_freed_memory()  # the loaded weights, which DDP has copied into its buffer
        self.optimizer = Optimizer(chunks, role.optimizer, self.layout)
        return chunks

    def train(self, batch: Batch, loss: Loss, lr: float, temperature: float) -> Update:
        """One optimizer step. The metrics are this rank's share."""
        self.optimizer.zero_grad()
        # Only for an update: after a forward-only pass, megatron-core 0.21's pipeline schedules leave
        # `no_sync` open. Python closes it at any later time, which starts the gradients' reduction too early.
        no_syncs = [chunk.no_sync for chunk in self.chunks]
        self.config.no_sync_func = no_syncs if len(no_syncs) > 1 else no_syncs[0]
        try:
            results = self._run(batch, loss, temperature, forward_only=False)
        finally:
            self.config.no_sync_func = None
        grad_norm = self.optimizer.step(lr)
        sums: dict[str, Any] = defaultdict(float)
        for _, _, metrics in results:
            for name, value in metrics.items():
                sums[name] += value.double()
        return Update({name: float(value) for name, value in sums.items()}, grad_norm)


def _finish_without_averaging(chunks: list[nn.Module], token_count: Any, **groups: Any) -> None:
    finalize_model_grads(chunks, None, **groups)
