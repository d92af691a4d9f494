"""The weights of a model that has no optimizer and yet changes, in the form that a checkpoint takes."""

import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace

import torch
from megatron.core import parallel_state
from torch import Tensor

from models.files.weights import is_expert
from models.parallel.shards import Piece, all_pieces, pieces_of
from workers.training.model import MegatronModel
from workers.training.optimizer import Block


class FrozenWeights:
    """It has those members of `Optimizer` that saving and loading use."""

    updates = 0

    def __init__(self, model: MegatronModel) -> None:
        """The weights must be on the device."""
        self._model = model
        self.state_blocks = weight_blocks(all_pieces(model.stages))
        self.in_weights = {key for key, _ in self.state_blocks}
        self.before_change: Callable[[], None] = lambda: None  # set by whoever is still reading them

    def host_copy(self, view: Tensor) -> Tensor:
        return self._model.weights.host_copy(view).float()

    @torch.no_grad()
    def copy_from(self, source: MegatronModel) -> None:
        """Take the weights of the same model in the same layout, which may be offloaded."""
        with self.resident():
            for stage, other in zip(self._model.stages, source.stages, strict=True):
                for own, new in zip(stage.parameters(), other.parameters(), strict=True):
                    own.copy_(source.weights.host_copy(new))

    def slices_of(self, buckets: Iterable[dict[str, Tensor]]) -> dict[Piece, Tensor]:
        """This rank's slices of whole tensors, in host memory, since the weights may be offloaded."""
        pieces = defaultdict(list)
        for parameter in (each for stage in self._model.stages for each in stage.parameters()):
            for piece in pieces_of(parameter):
                pieces[piece.name].append(piece)
        return {
            piece: whole[piece.index].to("cpu", copy=True)
            for bucket in buckets
            for name, whole in bucket.items()
            for piece in pieces[name]
        }

    @torch.no_grad()
    def fill(self, slices: dict[Piece, Tensor]) -> None:
        """Take the weights of the same model in any layout, as `slices_of` has cut them."""
        with self.resident():
            for piece, values in all_pieces(self._model.stages):
                values.copy_(slices[piece])

    @contextmanager
    def resident(self) -> Iterator[None]:
        """The weights, which must be on the device, may be changed."""
        self.before_change()
        yield
        self._model.weights.has_changed = True

    def adopt(self, updates: int) -> None:
        """Nothing is left to do after loading, since every rank has read all that it holds."""


def weight_blocks(pieces: Iterable[tuple[Piece, Tensor]]) -> list[tuple[str, Block]]:
    """Weights that no optimizer divides among the replicas, under their keys in a checkpoint."""
    return [(f"weights.{piece.name}", _block(piece, values)) for piece, values in pieces if values.numel()]


def _block(piece: Piece, values: Tensor) -> Block:
    """All replicas hold every piece, so they share the writing by the tensors' names."""
    replicas = (
        parallel_state.get_expert_data_parallel_group()
        if is_expert(piece.name)
        else parallel_state.get_data_parallel_group(with_context_parallel=True)
    )
    writes = piece.span.owner and zlib.crc32(piece.name.encode()) % replicas.size() == replicas.rank()
    values = values if piece.shape else values.view(1)
    origin = tuple(piece.span.start if dim == piece.dim else 0 for dim in range(values.ndim))
    return Block(replace(piece, span=replace(piece.span, owner=writes)), origin, values)
