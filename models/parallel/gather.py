"""Whole Hugging Face tensors from a model's shards, a bounded bucket at a time."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from math import prod

import torch
from megatron.core import parallel_state
from torch import Tensor, nn

from models.parallel.shards import all_pieces, pieces_of

type Keep = Callable[[str], bool]  # by a tensor's name


def whole_shapes(stages: Sequence[nn.Module], keep: Keep) -> dict[str, tuple[int, ...]]:
    """The tensors of a model replica, in the same order on each of its ranks."""
    group = parallel_state.get_model_parallel_group()
    own = {piece.name: piece.shape for piece, _ in all_pieces(stages) if keep(piece.name)}
    of_ranks = [own] * group.size()
    if group.size() > 1:
        torch.distributed.all_gather_object(of_ranks, own, group)
    return {name: shape for of_rank in of_ranks for name, shape in of_rank.items()}


def whole_tensors(
    stages: Sequence[nn.Module], bucket_bytes: int, keep: Keep = lambda _: True
) -> Iterator[dict[str, Tensor]]:
    """Every rank of a model replica gets every tensor. A bucket is valid until the next is asked for.

    Weights come with their LoRA merged in. The only extra memory is one merged piece, and one buffer of
    `bucket_bytes`, or of the largest tensor if that is more.
    """
    group, shapes = parallel_state.get_model_parallel_group(), whole_shapes(stages, keep)
    owned = defaultdict(list)
    for parameter in (parameter for stage in stages for parameter in stage.parameters()):
        for piece in pieces_of(parameter):
            if piece.span.owner and piece.name in shapes:
                owned[piece.name].append(
                    (piece, piece.in_parameter(parameter.detach()), vars(parameter).get("merge"))
                )
    if group.size() == 1 and all(not merge and not more for (_, _, merge), *more in owned.values()):
        yield {name: view for name, ((_, view, _),) in owned.items()}
        return

    sizes = {name: prod(shape) for name, shape in shapes.items()}
    like = next(stages[0].parameters())
    buffer = like.new_empty(
        max(min(bucket_bytes // like.element_size(), sum(sizes.values())), *sizes.values())
    )
    for names in _buckets(sizes, len(buffer)):
        flat = buffer[: sum(sizes[name] for name in names)].zero_()
        parts = zip(names, flat.split([sizes[name] for name in names]), strict=True)
        bucket = {name: part.view(shapes[name]) for name, part in parts}
        for name, whole in bucket.items():
            for piece, view, merge in owned[name]:
                whole[piece.index] = merge(piece, view) if merge else view
        # Each element has one owner, so the sum is exact, however unevenly the shards are cut.
        torch.distributed.all_reduce(flat, group=group)
        yield bucket


def _buckets(sizes: dict[str, int], capacity: int) -> Iterator[list[str]]:
    names: list[str] = []
    used = 0
    for name, size in sizes.items():
        if used + size > capacity:
            yield names
            names, used = [], 0
        names.append(name)
        used += size
    yield names
