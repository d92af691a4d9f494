"""Filling shards from weight files. A rank reads its own slices and nothing else."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from models.errors import UserError
from models.files.weights import stored_tensor
from models.parallel.shards import Piece


def load_pieces(pieces: Iterable[tuple[Piece, Tensor]], tensors: Mapping[str, Any], folder: Path) -> None:
    """`tensors` are the lazy slices of `folder`."""
    for piece, view in pieces:
        stored = stored_tensor(tensors, piece.name, folder)
        if (shape := tuple(stored.get_shape())) != piece.shape:
            raise UserError(f"{piece.name} in {folder} has the shape {shape}, where {piece.shape} is needed")
        view.copy_(stored[piece.index])
