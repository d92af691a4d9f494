"""One role's training state as a Megatron distributed checkpoint, under Hugging Face names and shapes.

Each rank writes and reads its own blocks in place. Nothing is gathered, and any layout reads any other's.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from megatron.core import dist_checkpointing
from megatron.core.dist_checkpointing.mapping import ShardedTensor
from torch.distributed.checkpoint import FileSystemReader
from torch.distributed.checkpoint.api import CheckpointException

from models.errors import UserError
from workers.training.optimizer import MOMENTS, Optimizer


def save(optimizer: Optimizer, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    with optimizer.resident(), _first_failure():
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
