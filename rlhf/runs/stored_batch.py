"""A `Batch` as text, for a callback's state. Reading one runs no code, as a pickle could."""

import json
from base64 import b64decode, b64encode
from dataclasses import asdict
from typing import Any

import safetensors.torch

from rlhf.data.prompts import Prompt
from rlhf.episode import Episode
from workers.batch import Batch

_TENSORS = ("prompt_ids", "prompt_lengths", "response_ids", "response_lengths", "group")
_COLUMNS = ("per_token", "per_response", "per_prompt_token")


def prompts_of(batch: Batch) -> list[Prompt]:
    """The row of the data for each of the batch's prompts. Of a user's own, only the ids are known."""
    rows = {group: x.prompt for group, x in zip(batch.group.tolist(), batch.episodes, strict=False) if x}
    return [rows.get(group) or Prompt(ids.tolist(), "") for group, ids in enumerate(batch.prompts())]


def stored_batch(batch: Batch) -> str:
    """Of its episodes only their rows of the data are kept, in which a value that JSON lacks becomes text."""
    tensors = {name: getattr(batch, name) for name in _TENSORS}
    tensors |= {f"{kind}.{name}": x for kind in _COLUMNS for name, x in getattr(batch, kind).items()}
    content = safetensors.torch.save({name: x.detach().contiguous().clone() for name, x in tensors.items()})
    prompts = [asdict(each) for each in prompts_of(batch)]
    return json.dumps([b64encode(content).decode(), batch.unit, prompts], default=str)


def restored_batch(text: str) -> Batch:
    content, unit, rows = json.loads(text)
    tensors, prompts = safetensors.torch.load(b64decode(content)), [Prompt(**row) for row in rows]
    fields: dict[str, Any] = {kind: {} for kind in _COLUMNS}
    for key, tensor in tensors.items():
        kind, is_column, name = key.partition(".")
        fields[kind] = fields[kind] | {name: tensor} if is_column else tensor
    episodes = tuple(Episode(prompts[group], has_ended=True) for group in fields["group"].tolist())
    return Batch(**fields, unit=unit, episodes=episodes)
