"""Whole Hugging Face tensors from a model's shards, a bounded bucket at a time."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from math import prod
from typing import Any, NamedTuple

import torch
from megatron.core import parallel_state
from torch import Tensor

from models.files.weights import dtype_of, is_expert
from models.parallel.buckets import names_by_bucket
from models.parallel.regions import layer_of
from models.parallel.shards import Piece, pieces_of
from models.parallel.stage import Stage

type Keep = Callable[[str], bool]  # by a tensor's name
type _Shapes = dict[str, tuple[int, ...]]


class _Kind(NamedTuple):
    """Tensors that travel together."""

    keep: Keep
    group: Any  # in which each of their elements has one owner


def whole_names(stages: Sequence[Stage], keep: Keep) -> list[str]:
    """The names of a model's tensors, in the same order on all ranks."""
    return [name for kind in _kinds(stages[0], keep) for name in _whole_shapes(stages, kind)]


def whole_tensors(
    stages: Sequence[Stage], bucket_bytes: int, keep: Keep = lambda _: True
) -> Iterator[dict[str, Tensor]]:
    """Buckets of whole tensors, the same on every rank. Each is valid until the next.

    Weights come with their LoRA merged in. The only extra memory is one merged piece, and one buffer of
    `bucket_bytes`, or of the largest tensor if that is more.
    """
    device = next(stages[0].parameters()).device
    for kind in _kinds(stages[0], keep):
        owned = _owned_pieces(stages, kind.keep)
        by_dtype: dict[torch.dtype, _Shapes] = defaultdict(dict)
        for name, shape in _whole_shapes(stages, kind).items():
            by_dtype[dtype_of(name, stages[0].config.params_dtype)][name] = shape
        for dtype, shapes in by_dtype.items():
            yield from _buckets(shapes, owned, dtype, device, kind.group, bucket_bytes)


class HeldExperts(NamedTuple):
    group: Any  # in which each expert has one holder
    shapes: list[dict[str, tuple[int, ...]]]  # of the tensors that each of its ranks holds
    tensors: dict[str, Callable[[], Tensor]]  # this rank's, with their LoRA merged in


def held_experts(stages: Sequence[Stage], keep: Keep) -> HeldExperts:
    """Of a model with experts. All ranks of the group must call it."""
    kind = _kinds(stages[0], keep)[-1]
    tensors = {name: piece.merged for name, (piece,) in _owned_pieces(stages, kind.keep).items()}
    return HeldExperts(kind.group, _shapes_by_rank(stages, kind), tensors)


def _kinds(stage: Stage, keep: Keep) -> list[_Kind]:
    replica = parallel_state.get_model_parallel_group()
    if not stage.has_experts:
        return [_Kind(keep, replica)]
    holders = parallel_state.get_expert_tensor_model_pipeline_parallel_group()
    return [
        _Kind(lambda name: keep(name) and not is_expert(name), replica),
        _Kind(lambda name: keep(name) and is_expert(name), holders),
    ]


def _shapes_by_rank(stages: Sequence[Stage], kind: _Kind) -> list[_Shapes]:
    pieces = (piece for stage in stages for each in stage.parameters() for piece in pieces_of(each))
    own = {piece.name: piece.shape for piece in pieces if kind.keep(piece.name)}
    return gathered_shapes(own, kind.group)


def gathered_shapes(own: _Shapes, group: Any) -> list[_Shapes]:
    """Those of each of the group's ranks. All of them must call it."""
    shapes_by_rank = [own] * group.size()
    if group.size() > 1:
        torch.distributed.all_gather_object(shapes_by_rank, own, group)
    return shapes_by_rank


def _whole_shapes(stages: Sequence[Stage], kind: _Kind) -> _Shapes:
    """Experts go layer by layer: to quantise one, an engine holds on to its tensors until it is whole."""
    shapes = {name: shape for own in _shapes_by_rank(stages, kind) for name, shape in own.items()}
    return dict(sorted(shapes.items(), key=lambda item: layer_of(item[0]) if is_expert(item[0]) else 0))


def _buckets(
    shapes: _Shapes,
    owned: dict[str, list["_OwnedPiece"]],
    dtype: torch.dtype,
    device: torch.device,
    group: Any,
    bucket_bytes: int,
) -> Iterator[dict[str, Tensor]]:
    if group.size() == 1 and all(len(owned[name]) == 1 and not owned[name][0].merge_lora for name in shapes):
        yield {name: owned[name][0].weights for name in shapes}
        return

    sizes = {name: prod(shape) for name, shape in shapes.items()}
    wanted = min(bucket_bytes // dtype.itemsize, sum(sizes.values()))
    buffer = torch.empty(max(wanted, *sizes.values()), dtype=dtype, device=device)
    for names in names_by_bucket(sizes, len(buffer)):
        bucket_sizes = [sizes[name] for name in names]
        flat = buffer[: sum(bucket_sizes)].zero_()
        bucket = {
            name: part.view(shapes[name]) for name, part in zip(names, flat.split(bucket_sizes), strict=True)
        }
        for name, whole in bucket.items():
            for each in owned[name]:
                whole[each.piece.index] = each.merged()
        # Each element has one owner, so the sum is exact, however unevenly the shards are cut.
        torch.distributed.all_reduce(flat, group=group)
        yield bucket


class _OwnedPiece(NamedTuple):
    piece: Piece
    weights: Tensor  # a view into the parameter
    merge_lora: Callable[[Piece, Tensor], Tensor] | None

    def merged(self) -> Tensor:
        return self.merge_lora(self.piece, self.weights) if self.merge_lora else self.weights


def _owned_pieces(stages: Sequence[Stage], keep: Keep) -> dict[str, list[_OwnedPiece]]:
    """This rank's pieces by their tensor's name, without copies that another rank owns."""
    owned = defaultdict(list)
    for stage in stages:
        for parameter in stage.parameters():
            for piece in pieces_of(parameter):
                if piece.span.owner and keep(piece.name):
                    weights = piece.in_parameter(parameter.detach())
                    owned[piece.name].append(_OwnedPiece(piece, weights, vars(parameter).get("merge")))
    return owned
