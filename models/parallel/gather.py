"""Whole Hugging Face tensors from a model's shards, a bounded bucket at a time."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from math import prod
from typing import NamedTuple

import torch
from megatron.core import parallel_state
from torch import Tensor, nn

from models.parallel.buckets import names_by_bucket
from models.parallel.shards import Piece, all_pieces, pieces_of

type Keep = Callable[[str], bool]  # by a tensor's name


def whole_shapes(stages: Sequence[nn.Module], keep: Keep) -> dict[str, tuple[int, ...]]:
    """The shape of each tensor of a model replica, by name and in the same order on all its ranks."""
    group = parallel_state.get_model_parallel_group()
    own = {piece.name: piece.shape for piece, _ in all_pieces(stages) if keep(piece.name)}
    shapes_by_rank = [own] * group.size()
    if group.size() > 1:
        torch.distributed.all_gather_object(shapes_by_rank, own, group)
    return {name: shape for shapes in shapes_by_rank for name, shape in shapes.items()}


def whole_tensors(
    stages: Sequence[nn.Module], bucket_bytes: int, keep: Keep = lambda _: True
) -> Iterator[dict[str, Tensor]]:
    """Buckets of whole tensors, the same on every rank of a model replica. Each is valid until the next.

    Weights come with their LoRA merged in. The only extra memory is one merged piece, and one buffer of
    `bucket_bytes`, or of the largest tensor if that is more.
    """
    group, shapes = parallel_state.get_model_parallel_group(), whole_shapes(stages, keep)
    owned = _owned_pieces(stages, keep)
    held_whole = all(len(pieces) == 1 and not pieces[0].merge_lora for pieces in owned.values())
    if group.size() == 1 and held_whole:
        yield {name: pieces[0].weights for name, pieces in owned.items()}
        return

    sizes = {name: prod(shape) for name, shape in shapes.items()}
    any_parameter = next(stages[0].parameters())
    wanted = min(bucket_bytes // any_parameter.element_size(), sum(sizes.values()))
    buffer = any_parameter.new_empty(max(wanted, *sizes.values()))
    for names in names_by_bucket(sizes, len(buffer)):
        bucket_sizes = [sizes[name] for name in names]
        flat = buffer[: sum(bucket_sizes)].zero_()
        bucket = {
            name: part.view(shapes[name]) for name, part in zip(names, flat.split(bucket_sizes), strict=True)
        }
        for name, whole in bucket.items():
            for piece, weights, merge_lora in owned[name]:
                whole[piece.index] = merge_lora(piece, weights) if merge_lora else weights
        # Each element has one owner, so the sum is exact, however unevenly the shards are cut.
        torch.distributed.all_reduce(flat, group=group)
        yield bucket


class _OwnedPiece(NamedTuple):
    piece: Piece
    weights: Tensor  # a view into the parameter
    merge_lora: Callable[[Piece, Tensor], Tensor] | None


def _owned_pieces(stages: Sequence[nn.Module], keep: Keep) -> dict[str, list[_OwnedPiece]]:
    """This rank's pieces by their tensor's name, without copies that another rank owns."""
    owned = defaultdict(list)
    for stage in stages:
        for parameter in stage.parameters():
            for piece in pieces_of(parameter):
                if piece.span.owner and keep(piece.name):
                    weights = piece.in_parameter(parameter.detach())
                    owned[piece.name].append(_OwnedPiece(piece, weights, vars(parameter).get("merge")))
    return owned
