"""Filling shards from weight files. A rank reads its own slices and nothing else."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from models.errors import UserError
from models.parallel.shards import Piece


def load_pieces(pieces: Iterable[tuple[Piece, Tensor]], tensors: Mapping[str, Any], folder: Path) -> None:
    """`tensors` are the lazy slices of `folder`."""
    for piece, view in pieces:
        # A model that was saved without its head has no prefix such as `transformer.` in its names.
        stored = tensors.get(piece.name, tensors.get(piece.name.partition(".")[2]))
        if stored is None:
            raise UserError(f"the weights in {folder} lack {piece.name}")
        if (shape := tuple(stored.get_shape())) != piece.shape:
            raise UserError(f"{piece.name} in {folder} has the shape {shape}, where {piece.shape} is needed")
        view.copy_(stored[piece.index])
