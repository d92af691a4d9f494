"""Muon on sharded weights. Each Hugging Face matrix is orthogonalised whole, whatever the layout."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from math import prod, sqrt
from typing import Any

import torch
from megatron.core import parallel_state
from torch import Tensor

from models.parallel.buckets import names_by_bucket
from models.parallel.gather import gathered_shapes
from models.parallel.grouped import is_of_experts
from models.parallel.shards import Piece, block_of, pieces_of

_QUINTIC = 3.4445, -4.7750, 2.0315  # with five iterations, as in torch.optim.Muon
_ITERATIONS = 5
_ADAM_RMS = 0.2  # the usual size of AdamW's update, so that one learning rate serves both

type _Blocks = Iterable[tuple[Piece, tuple[int, ...], Tensor]]


def orthogonalised(matrix: Tensor) -> Tensor:
    """The matrix with its singular values brought near to 1, by Newton-Schulz iterations."""
    if matrix.shape[0] > matrix.shape[1]:
        return orthogonalised(matrix.T).T
    linear, cubic, quintic = _QUINTIC
    matrix = matrix / matrix.norm().clamp(min=1e-7)
    for _ in range(_ITERATIONS):
        gram = matrix @ matrix.T
        matrix = torch.addmm(
            matrix, torch.addmm(gram, gram, gram, beta=cubic, alpha=quintic), matrix, beta=linear
        )
    return matrix


class Orthogonaliser:
    """Puts whole matrices together a bucket at a time, and shares the work on them among their holders."""

    def __init__(self, parameters: Sequence[Tensor], bucket_bytes: int) -> None:
        """`parameters` are all of this rank's that take Muon. The arithmetic has their dtype."""
        self._like = parameters[:1]
        dense: dict[str, tuple[int, ...]] = {}
        experts: dict[str, tuple[int, ...]] = {}
        for each in parameters:
            (experts if is_of_experts(each) else dense).update((x.name, x.shape) for x in pieces_of(each))
        tp = parallel_state.get_tensor_model_parallel_group()
        dense = {name: shape for own in gathered_shapes(dense, tp) for name, shape in own.items()}
        holders = [
            (dense, [tp, parallel_state.get_data_parallel_group(with_context_parallel=True)]),
            (experts, [parallel_state.get_expert_data_parallel_group()]),
        ]
        self._buckets = [
            ({name: shapes[name] for name in names}, [group for group in groups if group.size() > 1])
            for shapes, groups in holders
            for names in names_by_bucket({name: prod(x) for name, x in shapes.items()}, bucket_bytes // 4)
        ]

    def replace(self, blocks: _Blocks) -> None:
        """Replace this rank's blocks of the directions by those of the updates, for a learning rate of 1."""
        by_name = defaultdict(list)
        for piece, origin, values in blocks:
            by_name[piece.name].append((piece, origin, values))
        for shapes, groups in self._buckets:
            sizes = [prod(shape) for shape in shapes.values()]
            bucket = self._like[0].new_zeros(sum(sizes))
            wholes = {name: x.view(shapes[name]) for name, x in zip(shapes, bucket.split(sizes), strict=True)}
            own = [block for name in shapes for block in by_name[name]]
            for piece, origin, values in own:
                if piece.span.owner:
                    block_of(wholes[piece.name], origin, values.shape).copy_(values)
            _sum(bucket, groups)
            rank, ranks = _place_among(groups)
            matrices = (x for whole in wholes.values() for x in whole.view(-1, *whole.shape[-2:]))
            for at, whole in enumerate(matrices):  # fused experts are a stack of them
                whole.copy_(orthogonalised(whole)) if at % ranks == rank else whole.zero_()
            _sum(bucket, groups)
            for piece, origin, values in own:
                values.copy_(block_of(wholes[piece.name], origin, values.shape))
                values.mul_(_ADAM_RMS * sqrt(max(piece.shape[-2:])))


def _place_among(groups: Sequence[Any]) -> tuple[int, int]:
    """This rank's number among the ranks that these groups span, and their count."""
    rank, ranks = 0, 1
    for group in groups:
        rank, ranks = rank * group.size() + group.rank(), ranks * group.size()
    return rank, ranks


def _sum(bucket: Tensor, groups: Sequence[Any]) -> None:
    """Each element is 0 on all ranks but one, so the sum is exact in any dtype."""
    for group in groups:
        torch.distributed.all_reduce(bucket, group=group)
