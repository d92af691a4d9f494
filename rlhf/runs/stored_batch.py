"""A `Batch` as text for a callback's state, and as a file for a replay. Reading either runs no code."""

import json
import math
from base64 import b64decode, b64encode
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from models.images import Image, ImageSpan, ImageSpans
from rlhf.console import printable
from rlhf.data.prompts import Prompt
from rlhf.episode import Episode, Score
from rlhf.plugins.runner import Failure
from rlhf.runs.stored_images import IMAGE, restored_images, stored_images
from workers.batch import Batch

_TENSORS = ("prompt_ids", "prompt_lengths", "response_ids", "response_lengths", "group")
_COLUMNS = ("per_token", "per_response", "per_prompt_token")
_UNSCORED = Score(math.nan, math.nan)


def prompts_of(batch: Batch) -> list[Prompt]:
    """The row of the data for each of the batch's prompts. Of a user's own, only the ids are known."""
    rows = {group: x.prompt for group, x in zip(batch.group.tolist(), batch.episodes, strict=False) if x}
    return [rows.get(group) or Prompt(ids.tolist(), "") for group, ids in enumerate(batch.prompts())]


def stored_batch(batch: Batch) -> str:
    return _described(batch, b64encode(safetensors.torch.save(_tensors_of(batch))).decode())


def restored_batch(text: str) -> Batch:
    content, *description = _read(text)
    return _assembled(safetensors.torch.load(b64decode(content)), *description)


def batch_as_bytes(batch: Batch, notes: Any) -> bytes:
    """A safetensors file, which also holds these `notes` as JSON."""
    description = torch.frombuffer(bytearray(_described(batch, notes).encode()), dtype=torch.uint8)
    return safetensors.torch.save(_tensors_of(batch) | {"description": description})


def batch_from_bytes(content: bytes) -> tuple[Batch, Any]:
    tensors = safetensors.torch.load(content)
    notes, *description = _read(tensors.pop("description").numpy().tobytes().decode())
    return _assembled(tensors, *description), notes


def _tensors_of(batch: Batch) -> dict[str, Tensor]:
    tensors = {name: getattr(batch, name) for name in _TENSORS}
    tensors |= {f"{kind}.{name}": x for kind in _COLUMNS for name, x in getattr(batch, kind).items()}
    tensors |= {f"score.{name}": x for name, x in _score_columns(batch).items()}
    return {name: x.detach().contiguous().clone() for name, x in tensors.items()}  # none may share memory


def _score_columns(batch: Batch) -> dict[str, Tensor]:
    """The episodes' scores, whose parts and failures GDPO reads. NaN stands for a part that one lacks."""
    if not any(each and each.score for each in batch.episodes):
        return {}
    scores = [(each and each.score) or _UNSCORED for each in batch.episodes]
    columns = {"whole": [[x.reward, x.unshaped, bool(x.failure)] for x in scores]}
    for name in dict.fromkeys(name for each in scores for name in each.parts):
        columns[f"parts.{name}"] = [[each.parts.get(name, math.nan)] for each in scores]
    return {name: torch.tensor(column, dtype=torch.float64) for name, column in columns.items()}


def _scores(columns: dict[str, Tensor]) -> list[Score]:
    parts = {name.removeprefix("parts."): x[:, 0].tolist() for name, x in columns.items() if name != "whole"}
    return [
        Score(
            reward,
            unshaped,
            {name: column[row] for name, column in parts.items() if not math.isnan(column[row])},
            Failure("its reward had failed before the batch was stored") if has_failed else None,
        )
        for row, (reward, unshaped, has_failed) in enumerate(columns["whole"].tolist())
    ]


def _described(batch: Batch, first: Any) -> str:
    """With its episodes' rows of the data, in which a value that JSON lacks becomes text."""
    images: dict[Image, None] = {}

    def plain(value: Any) -> Any:
        if not isinstance(value, Image):
            return str(value)
        images[value] = None
        return {IMAGE: value.hash}

    fields = [first, batch.unit, [vars(x) | {"where": printable(x.where)} for x in prompts_of(batch)]]
    spans = [batch.prompt_images, batch.response_images] if batch.prompt_images else []
    text = json.dumps(fields + spans, default=plain)
    return json.dumps({"images": stored_images(images), "batch": text}) if images else text


def _read(text: str) -> list[Any]:
    stored = json.loads(text)
    if isinstance(stored, dict):
        images = restored_images(stored["images"])
        stored = json.loads(stored["batch"], object_hook=lambda x: images[x[IMAGE]] if IMAGE in x else x)
    return stored


def _assembled(tensors: dict[str, Tensor], unit: int, rows: list[dict[str, Any]], *spans: Any) -> Batch:
    prompts = list(map(_prompt, rows))
    fields: dict[str, Any] = {kind: {} for kind in (*_COLUMNS, "score")}
    for key, tensor in tensors.items():
        kind, is_column, name = key.partition(".")
        fields[kind] = fields[kind] | {name: tensor} if is_column else tensor
    episodes = tuple(Episode(prompts[group], has_ended=True) for group in fields["group"].tolist())
    if columns := fields.pop("score"):
        for episode, score in zip(episodes, _scores(columns), strict=True):
            episode.score = score
    batch = Batch(**fields, unit=unit, episodes=episodes)
    return batch.with_images(*(list(map(_spans, each)) for each in spans)) if spans else batch


def _prompt(row: dict[str, Any]) -> Prompt:
    spans, shown = _spans(row.get("images", ())), tuple(row.get("message_images", ()))
    fields: dict[str, Any] = row | {"images": spans, "message_images": shown}
    return Prompt(**fields)


def _spans(stored: Any) -> ImageSpans:
    return tuple(ImageSpan(*each) for each in stored)
