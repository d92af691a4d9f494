"""Rows in an unnamed temporary file, with their images apart from them."""

import io
import os
import pickle
import tempfile
import weakref
from array import array
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from models.images import Image


class Spool:
    """A row that is read back holds no image's bytes: they stay in their own file, or once in this one."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._places, self._size = array("q"), 0  # each row's start and length
        self._images: dict[str, tuple[int, int]] = {}  # the same for each image, by its hash

    def append(self, row: Any, images: Sequence[Image]) -> None:
        """`images` are all that the row refers to."""
        for image in images:
            if not isinstance(image.source, Path) and image.hash not in self._images:
                self._images[image.hash] = self._write(image.read())
        content = _Pickler(self._images).dumps(row) if images else pickle.dumps(row)
        self._places.extend(self._write(content))

    def flush(self) -> None:
        self._file.flush()

    def __getitem__(self, index: int) -> Any:
        return _Unpickler(self._read(*self._places[2 * index : 2 * index + 2]), self._read).load()

    def _write(self, content: bytes) -> tuple[int, int]:
        start, self._size = self._size, self._size + self._file.write(content)
        return start, len(content)

    def _read(self, start: int, length: int) -> bytes:
        return os.pread(self._file.fileno(), length, start)


class _Pickler(pickle.Pickler):
    def __init__(self, places: Mapping[str, tuple[int, int]]) -> None:
        self._places, self._content = places, io.BytesIO()
        super().__init__(self._content)

    def dumps(self, row: Any) -> bytes:
        self.dump(row)
        return self._content.getvalue()

    def persistent_id(self, value: Any) -> tuple[Any, ...] | None:
        if not isinstance(value, Image):
            return None
        return (
            value.hash,
            value.width,
            value.height,
            value.options,
            self._places.get(value.hash, value.source),
        )


class _Unpickler(pickle.Unpickler):
    def __init__(self, content: bytes, read: Callable[[int, int], bytes]) -> None:
        super().__init__(io.BytesIO(content))
        self._read = read
        self._images: dict[str, Image] = {}  # one object each, so that pickling the row writes it once

    def persistent_load(self, reference: tuple[Any, ...]) -> Image:
        hash, width, height, options, place = reference
        source = place if isinstance(place, Path) else partial(self._read, *place)
        return self._images.setdefault(hash, Image(hash, width, height, options, source))
