"""The weights in a checkpoint, read by one process without Megatron's groups."""

import json
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor

_PREFIX = "weights."
_FROZEN = "frozen.json"


def write_frozen_names(folder: Path, names: Iterable[str]) -> None:
    """An adapter's checkpoint only names the base model's tensors."""
    (folder / _FROZEN).write_text(json.dumps(list(names)))


def read_frozen_names(folder: Path) -> list[str]:
    return json.loads((folder / _FROZEN).read_bytes())


def read_weights(folder: Path, dtype: torch.dtype, bucket_bytes: int = 2**30) -> Iterator[tuple[str, Tensor]]:
    """Whole tensors under their Hugging Face names, a bucket at a time."""
    stored = dcp.FileSystemReader(folder).read_metadata().state_dict_metadata
    keys = sorted(key for key in stored if key.startswith(_PREFIX))
    bucket: dict[str, Tensor] = {}
    for key in keys:
        bucket[key] = torch.empty(stored[key].size, dtype=dtype)  # type: ignore[union-attr]
        if key == keys[-1] or sum(tensor.nbytes for tensor in bucket.values()) >= bucket_bytes:
            with warnings.catch_warnings(action="ignore"):  # that there is no process group
                dcp.load(bucket, checkpoint_id=folder, no_dist=True)
            yield from ((name.removeprefix(_PREFIX), tensor) for name, tensor in bucket.items())
            bucket = {}
