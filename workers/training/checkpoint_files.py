"""One role's files in a checkpoint: blocks of float32 tensors, under Hugging Face names and shapes.

Each rank writes its blocks one after another into `rank_N.bin`, and then that file's size and checksum into
`rank_N.crc`. `index.json` says where every block lies. Any layout reads any other's, and so does one process.
"""

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from math import prod
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from models.errors import UserError
from models.files import storage
from models.files.weights import dtype_of

INDEX, FROZEN = "index.json", "frozen.json"
ITEM_BYTES = 4
_WEIGHTS = "weights."


class Chunk(NamedTuple):
    """A rectangular part of a tensor, and where its bytes are."""

    key: str  # the kind of state, a dot, and the tensor's name
    shape: Sequence[int]  # of the whole tensor
    origin: Sequence[int]
    size: Sequence[int]
    file: str
    offset: int


class Manifest(NamedTuple):
    """What one rank is writing."""

    chunks: list[Chunk]
    updates: int  # optimizer steps so far
    frozen: list[str] | None  # an adapter's checkpoint only names the base model's tensors


def data_file(rank: int) -> str:
    return f"rank_{rank}.bin"


def checksum_file(rank: int) -> str:
    return f"rank_{rank}.crc"


def index_files(manifests: Sequence[Manifest]) -> dict[str, bytes]:
    """The contents of the files that describe all ranks' data, with the index last."""
    chunks = [chunk for manifest in manifests for chunk in manifest.chunks]
    frozen = {} if manifests[0].frozen is None else {FROZEN: json.dumps(manifests[0].frozen).encode()}
    return frozen | {INDEX: json.dumps({"updates": manifests[0].updates, "chunks": chunks}).encode()}


def read_frozen_names(folder: Path) -> list[str]:
    return json.loads((folder / FROZEN).read_bytes())


class StoredState:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._chunks: dict[str, list[Chunk]] = defaultdict(list)
        try:
            self.updates, chunks = self._read_index()
        except (FileNotFoundError, ValueError, KeyError, TypeError, AttributeError) as error:
            raise UserError(f"{folder} holds no saved model: {error}") from None
        for chunk in chunks:
            if not storage.is_inside(chunk.file):
                raise UserError(f"{folder} names a file outside itself, {chunk.file}")
            self._chunks[chunk.key].append(chunk)
        self.shapes = {key: tuple(chunks[0].shape) for key, chunks in self._chunks.items()}

    def _read_index(self) -> tuple[int, Iterable[Chunk]]:
        index = json.loads((self._folder / INDEX).read_bytes())
        return index["updates"], [Chunk(*each) for each in index["chunks"]]

    def fill(self, key: str, origin: Sequence[int], target: Tensor) -> None:
        """Copy the stored part of a tensor that begins at `origin` into `target`."""
        filled = 0
        for chunk in self._chunks[key]:
            low = list(map(max, origin, chunk.origin))
            high = list(map(min, _ends(origin, target.shape), _ends(chunk.origin, chunk.size)))
            if all(start < stop for start, stop in zip(low, high, strict=True)):
                rows = self._read_rows(chunk, low[0] - chunk.origin[0], high[0] - chunk.origin[0])
                part = rows[_window(low, high, (low[0], *chunk.origin[1:]))]
                target[_window(low, high, origin)].copy_(part)
                filled += part.numel()
        if filled != target.numel():
            raise UserError(f"{self._folder} holds only a part of {key}")

    def _read_rows(self, chunk: Chunk, start: int, stop: int) -> Tensor:
        row_bytes = ITEM_BYTES * prod(chunk.size[1:])
        content = self._read_bytes(chunk.file, chunk.offset + start * row_bytes, (stop - start) * row_bytes)
        return torch.frombuffer(content, dtype=torch.float32).view(-1, *chunk.size[1:])

    def _read_bytes(self, name: str, offset: int, length: int) -> bytearray:
        path, content = self._folder / name, bytearray(length)
        no_read_ahead = {"cache_type": "none"} if storage.is_remote(path) else {}
        with path.open("rb", **no_read_ahead) as file:  # type: ignore[call-overload]
            file.seek(offset)
            if file.readinto(content) != length:
                raise UserError(f"{path} ends too early")
        return content

    def weights(self, dtype: torch.dtype) -> Iterator[tuple[str, Tensor]]:
        """Whole tensors under their Hugging Face names, one at a time."""
        for key in sorted(key for key in self.shapes if key.startswith(_WEIGHTS)):
            whole = torch.empty(self.shapes[key], dtype=dtype_of(key, dtype))
            self.fill(key, [0] * max(whole.ndim, 1), torch.atleast_1d(whole))  # as a scalar is stored
            yield key.removeprefix(_WEIGHTS), whole


def _ends(origin: Sequence[int], size: Sequence[int]) -> list[int]:
    return [start + length for start, length in zip(origin, size, strict=True)]


def _window(low: Sequence[int], high: Sequence[int], origin: Sequence[int]) -> tuple[slice, ...]:
    """Selects the rectangle from `low` to `high` in a block that begins at `origin`."""
    return tuple(slice(start - at, stop - at) for start, stop, at in zip(low, high, origin, strict=True))
