"""A rank's part in saving and loading a role's master weights and optimizer state. It needs no collective."""

import json
import os
import threading
import zlib
from collections import deque
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

import psutil
import torch
from torch import Tensor

from models.errors import UserError
from models.files import storage
from workers.training.checkpoint_files import ITEM_BYTES, Chunk, checksum_file, data_file
from workers.training.checkpoint_format_1 import open_state
from workers.training.frozen_weights import FrozenWeights
from workers.training.optimizer import Optimizer

_SPARE_MEMORY = 0.2  # the share of the host's memory that copies of unwritten blocks leave free


class Writer:
    """Writes from the live state in a thread, one block at a time, while the next step begins.

    Nothing changes that state before the next optimizer step, which calls `release` first.
    """

    def __init__(self, optimizer: Optimizer | FrozenWeights, folder: Path) -> None:
        rank, offset = torch.distributed.get_rank(), 0
        self.chunks: list[Chunk] = []
        self._live: deque[Tensor] = deque()  # blocks still to be written, as views of the state
        self._copied: deque[Tensor] = deque()  # those before them, which `release` has copied
        weights_first = sorted(optimizer.state_blocks, key=lambda each: each[0] not in optimizer.in_weights)
        for key, (piece, origin, values) in weights_first:
            if piece.span.owner:
                self.chunks.append(
                    Chunk(key, piece.shape, origin, tuple(values.shape), data_file(rank), offset)
                )
                self._live.append(values)
                offset += ITEM_BYTES * values.numel()
        self._others = sum(chunk.key not in optimizer.in_weights for chunk in self.chunks)
        self._read, self._lock = optimizer.host_copy, threading.Lock()
        optimizer.before_change = self.release
        thread = ThreadPoolExecutor(1)
        self._done = thread.submit(self._write, folder, rank)
        thread.shutdown(wait=False)

    def release(self, only_weights: bool = False) -> None:
        """Copy the unwritten blocks to the host, or wait for the writing where memory is short."""
        while len(self._live) > (self._others if only_weights else 0) and not self._done.done():
            if _free_share_of_memory() < _SPARE_MEMORY:
                wait([self._done], timeout=0.2)
                continue
            with self._lock:
                if self._live:
                    self._copied.append(self._read(self._live.popleft()))
        with self._lock:  # the thread may still be copying the last block
            pass

    def has_ended(self, patient: bool) -> bool:
        while patient and not self._done.done():
            wait([self._done], timeout=1)  # in a loop, so that the rank does not count as hung
        return self._done.done()

    def result(self) -> None:
        """Raises what the writing has failed with."""
        self._live.clear()
        self._copied.clear()
        self._done.result()

    def _write(self, folder: Path, rank: int) -> None:
        with storage.client_errors_as_os_errors():
            storage.make_folder(folder)
            size = crc = 0
            with (folder / data_file(rank)).open("wb") as file:
                for _ in self.chunks:
                    with self._lock:
                        block = self._copied.popleft() if self._copied else self._read(self._live.popleft())
                    size, crc = size + block.nbytes, _append(file, block, crc)
                if not storage.is_remote(folder):
                    file.flush()
                    os.fsync(file.fileno())
            (folder / checksum_file(rank)).write_text(json.dumps([size, crc]))


def _append(file: BinaryIO, block: Tensor, crc: int) -> int:
    """Returns the file's checksum so far."""
    content = block.numpy().data.cast("B")
    file.write(content)
    return zlib.crc32(content, crc)


def _free_share_of_memory() -> float:
    host = psutil.virtual_memory()
    share = host.available / host.total
    with suppress(OSError, ValueError):  # no container, or one without a limit
        used, limit = (int(Path(f"/sys/fs/cgroup/memory.{name}").read_text()) for name in ("current", "max"))
        share = min(share, 1 - used / limit)
    return share


def load(optimizer: Optimizer | FrozenWeights, folder: Path) -> None:
    with storage.client_errors_as_os_errors():
        stored = open_state(folder)
        for key, (piece, _, _) in optimizer.state_blocks:
            if stored.shapes.get(key) != piece.shape:
                raise UserError(
                    f"{folder} has no {key} of the shape {piece.shape}. Load it with the model, "
                    "model.lora, model.soft_prompt and optimizer that it was saved with"
                )
        with optimizer.resident():
            for key, (_, origin, values) in optimizer.state_blocks:
                stored.fill(key, origin, values)
            optimizer.adopt(stored.updates)
