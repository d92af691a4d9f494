"""Summing, once an update, the gradients of weights that tensor-parallel ranks hold copies of.

These are the norms under sequence parallelism, routers, and key-value heads that are fewer than the ranks.
"""

from collections.abc import Iterable
from math import prod

import torch
from megatron.core import parallel_state
from torch import Tensor, nn

from models.parallel.buckets import names_by_bucket
from models.parallel.shards import Piece, block_of, leave_unsummed


class CopiedGradients:
    """Takes the summing over from the parameters' own hooks, which would do it in every micro-batch."""

    def __init__(self, chunks: list[nn.Module], bucket_bytes: int) -> None:
        trained = [each for chunk in chunks for each in chunk.parameters() if each.requires_grad]
        self._device = trained[0].device
        self._shapes = {piece.name: piece.shape or (1,) for each in trained for piece in leave_unsummed(each)}
        sizes = {name: prod(shape) for name, shape in self._shapes.items()}
        self._buckets = [
            {name: sizes[name] for name in names} for names in names_by_bucket(sizes, bucket_bytes // 4)
        ]

    def sum(self, blocks: Iterable[tuple[Piece, tuple[int, ...], Tensor]]) -> None:
        """In place, in this rank's blocks of the gradient, which is already summed over the replicas.

        Where tensor-parallel shards are uneven, the distributed optimizer cuts each copy at other places.
        So the blocks are added up in whole tensors. megatron-core 0.21 adds them as they lie, which is wrong.
        """
        if not self._buckets:
            return
        copied = [(piece.name, origin, values) for piece, origin, values in blocks if piece.span.partial]
        for sizes in self._buckets:
            bucket = torch.zeros(sum(sizes.values()), dtype=torch.float32, device=self._device)
            wholes = dict(zip(sizes, bucket.split(list(sizes.values())), strict=True))
            pairs = [
                (values, block_of(wholes[name].view(self._shapes[name]), origin, values.shape))
                for name, origin, values in copied
                if name in sizes
            ]
            for values, place in pairs:
                place.copy_(values)
            _all_reduce_over_stage(bucket)
            for values, place in pairs:
                values.copy_(place)


def _all_reduce_over_stage(tensor: Tensor) -> None:
    """In two groups that are in use anyway, since one more would take NCCL's memory."""
    for group in (
        parallel_state.get_tensor_model_parallel_group(),
        parallel_state.get_data_parallel_group(with_context_parallel=True),
    ):
        if group.size() > 1:
            torch.distributed.all_reduce(tensor, group=group)
