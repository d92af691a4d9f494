"""Reading format 1, which is Megatron's distributed checkpoint, without running any code from its pickles."""

import io
import pickle
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from models.errors import UserError
from workers.training.checkpoint_files import Chunk, StoredState

_METADATA = ".metadata"


def open_state(folder: Path) -> StoredState:
    """A role's stored state, in either format."""
    return _Format1State(folder) if (folder / _METADATA).exists() else StoredState(folder)


class _Inert:
    """Takes the place of every class and function that a pickle names. It keeps what it is given."""

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        if isinstance(state, dict):
            vars(self).update(state)


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        return tuple if (module, name) == ("torch", "Size") else type(name, (_Inert,), {})


class _Format1State(StoredState):
    def _read_index(self) -> tuple[int, Iterable[Chunk]]:
        try:
            metadata = _Unpickler(io.BytesIO((self._folder / _METADATA).read_bytes())).load()
        except (pickle.UnpicklingError, EOFError) as error:
            raise ValueError(error) from None
        self._lengths: dict[tuple[str, int], int] = {}  # by file and offset
        places = {}
        for index, place in metadata.storage_data.items():
            self._lengths[place.relative_path, place.offset] = place.length
            places[index.fqn, getattr(index, "offset", None)] = place.relative_path, place.offset
        (common,) = self._load(*places["common_state/shard_0_1", None])
        return common["updates"], [
            Chunk(key, tensor.size, each.offsets, each.sizes, *places[key, each.offsets])
            for key, tensor in metadata.state_dict_metadata.items()
            for each in getattr(tensor, "chunks", ())
        ]

    def _read_rows(self, chunk: Chunk, start: int, stop: int) -> Tensor:
        return self._load(chunk.file, chunk.offset)[start:stop]

    def _load(self, file: str, offset: int) -> Any:
        content = self._read_bytes(file, offset, self._lengths[file, offset])
        try:
            return torch.load(io.BytesIO(content), map_location="cpu", weights_only=True)
        except pickle.UnpicklingError:
            raise UserError(f"{self._folder / file} holds more than tensors, and is not opened") from None
