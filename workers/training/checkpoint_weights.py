"""The weights in a checkpoint, read by one process without Megatron's groups."""

from collections.abc import Iterator
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor

_PREFIX = "weights."


def read_weights(folder: Path, dtype: torch.dtype, bucket_bytes: int = 2**30) -> Iterator[tuple[str, Tensor]]:
    """Whole tensors under their Hugging Face names, a bucket at a time."""
    stored = dcp.FileSystemReader(folder).read_metadata().state_dict_metadata
    keys = sorted(key for key in stored if key.startswith(_PREFIX))
    bucket: dict[str, Tensor] = {}
    for key in keys:
        bucket[key] = torch.empty(stored[key].size, dtype=dtype)  # type: ignore[union-attr]
        if key == keys[-1] or sum(tensor.nbytes for tensor in bucket.values()) >= bucket_bytes:
            dcp.load(bucket, checkpoint_id=folder, no_dist=True)
            yield from ((name.removeprefix(_PREFIX), tensor) for name, tensor in bucket.items())
            bucket = {}
