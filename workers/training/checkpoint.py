"""One role's training state as a Megatron distributed checkpoint, under Hugging Face names and shapes.

Each rank writes and reads its own blocks in place. Nothing is gathered, and any layout reads any other's.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from math import prod
from pathlib import Path
from typing import Any
from unittest.mock import patch

from megatron.core import dist_checkpointing
from megatron.core.dist_checkpointing.mapping import ShardedTensor
from megatron.core.dist_checkpointing.strategies import torch as strategy
from torch.distributed.checkpoint import FileSystemReader, FileSystemWriter, SavePlan, SavePlanner, WriteItem
from torch.distributed.checkpoint.api import CheckpointException
from torch.futures import Future

from models.errors import UserError
from workers.training.optimizer import MOMENTS, Optimizer

FILE_BYTES = 2**30


class _BoundedWriter(FileSystemWriter):
    """Writes a rank's blocks into files of about `FILE_BYTES`, one after another.

    Torch 2.11 holds a host copy of every block until its file is whole. With a GPU it would pin those
    copies too, and keep that memory for good.
    """

    def __init__(self, folder: str | Path, thread_count: int) -> None:
        super().__init__(folder, thread_count=thread_count, per_thread_copy_ahead=0)

    def write_data(self, plan: SavePlan, planner: SavePlanner) -> Future:
        results, place = [], plan.storage_data
        for number, items in enumerate(_by_file(plan.items)):
            own = replace(plan, items=items, storage_data=replace(place, prefix=f"{place.prefix}{number}_"))
            results += super().write_data(own, planner).wait()
        written: Future[Any] = Future()
        written.set_result(results)
        return written


def _by_file(items: list[WriteItem]) -> list[list[WriteItem]]:
    files: list[list[WriteItem]] = [[]]
    used = 0
    for item in items:
        size = 4 * prod(item.tensor_data.chunk.sizes) if item.tensor_data else 0  # all are float32
        if files[-1] and used + size > FILE_BYTES:
            files.append([])
            used = 0
        files[-1].append(item)
        used += size
    return files


def save(optimizer: Optimizer, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    writer = patch.object(strategy, "_get_filesystem_writer", _BoundedWriter)
    with optimizer.resident(), _first_failure(), writer:
        dist_checkpointing.save({"blocks": _blocks(optimizer), "updates": optimizer.updates}, str(folder))


def load(optimizer: Optimizer, folder: Path) -> None:
    with optimizer.resident(), _first_failure():
        blocks = _blocks(optimizer)
        _require_stored(blocks.values(), folder)
        views = {name: block.data for name, block in blocks.items()}
        loaded = dist_checkpointing.load({"blocks": blocks}, str(folder))
        for name, view in views.items():
            view.copy_(loaded["blocks"][name].view_as(view))
        optimizer.adopt(loaded["updates"])


def _require_stored(blocks: Iterable[ShardedTensor], folder: Path) -> None:
    stored = FileSystemReader(folder).read_metadata().state_dict_metadata
    for block in blocks:
        if getattr(stored.get(block.key), "size", None) != block.global_shape:
            raise UserError(
                f"{folder} has no {block.key.partition('.')[2]} of the shape {block.global_shape}. "
                "Load it with the model, model.lora and model.soft_prompt that it was saved with"
            )


def _blocks(optimizer: Optimizer) -> dict[str, ShardedTensor]:
    return {
        f"{kind}.{index}": ShardedTensor(
            key=f"{kind}.{piece.name}",
            data=values,
            dtype=values.dtype,
            local_shape=tuple(values.shape),
            global_shape=piece.shape,
            global_offset=origin,
            axis_fragmentations=None,
            replica_id=0 if piece.span.owner else 1,
        )
        for kind in ("weights", *MOMENTS)
        for index, (piece, origin, values) in enumerate(optimizer.blocks(kind))
    }


@contextmanager
def _first_failure() -> Iterator[None]:
    """Torch wraps all ranks' errors in a BaseException, which Ray would take for the worker's end."""
    try:
        yield
    except CheckpointException as error:
        rank, (cause, _) = min(error.failures.items())
        raise OSError(f"checkpoint files of rank {rank}: {cause}") from error
