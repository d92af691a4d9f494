"""Whole Hugging Face tensors from a model's shards, a bounded bucket at a time."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from math import prod

import torch
from megatron.core import parallel_state
from torch import Tensor, nn

from models.parallel.shards import all_pieces


def whole_tensors(stages: Sequence[nn.Module], bucket_bytes: int) -> Iterator[dict[str, Tensor]]:
    """Every rank of a model replica gets every tensor. A bucket is valid until the next is asked for.

    The only extra memory is one buffer of `bucket_bytes`, or of the largest tensor if that is more.
    """
    group = parallel_state.get_model_parallel_group()
    owned = defaultdict(list)
    for piece, view in all_pieces(stages):
        if piece.span.owner:
            owned[piece.name].append((piece, view))
    if group.size() == 1 and all(len(parts) == 1 for parts in owned.values()):
        yield {name: view for name, ((_, view),) in owned.items()}
        return

    of_ranks: list[dict[str, tuple[int, ...]]] = [{}] * group.size()
    own_shapes = {name: parts[0][0].shape for name, parts in owned.items()}
    torch.distributed.all_gather_object(of_ranks, own_shapes, group)
    shapes = {name: shape for of_rank in of_ranks for name, shape in of_rank.items()}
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
            for piece, view in owned[name]:
                whole[piece.index] = view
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
