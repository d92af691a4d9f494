"""The language model within a model's files, as a text-only model with one tensor for each expert.

A multimodal checkpoint's other weights are never loaded. They pass from its files into the export.
"""

import copy
import json
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch import Tensor

from models.files.weights import open_weights, write_weights

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

# By model_type: those that leave text to their language model alone.
MULTIMODAL = ("gemma3", "mistral3", "qwen3_5", "qwen3_5_moe")
_PROCESSOR_FILES = ("*processor_config.json", "chat_template.json")
# For each way to store a multimodal model: how its names begin, by how the text-only model's do.
_PREFIXES = (
    {"model.": "language_model.model.", "lm_head.": "language_model.lm_head."},
    {"model.": "model.language_model.", "lm_head.": "lm_head.", "score.": "score."},
)
_FUSED_EXPERTS = re.compile(r"(.*)\.mlp\.experts\.(gate_up|down)_proj")
_MIXTRAL = {"mlp": "block_sparse_moe", "gate_proj": "w1", "up_proj": "w3", "down_proj": "w2"}


def language_config(config: "PreTrainedConfig") -> "PreTrainedConfig":
    """The config itself, or a multimodal model's `text_config` with what the outer one decides."""
    if config.model_type not in MULTIMODAL:
        return config
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    text = copy.deepcopy(config.text_config)
    text.architectures = [MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(text.model_type, text.model_type)]
    for name in "tie_word_embeddings", "eos_token_id", "quantization_config":
        if getattr(config, name, None) is not None:
            setattr(text, name, getattr(config, name))
    return text


def is_multimodal(folder: Path) -> bool:
    return _model_type(folder) in MULTIMODAL


def processor_files(folder: Path) -> list[Path]:
    return [file for pattern in _PROCESSOR_FILES for file in folder.glob(pattern)]


def language_weights(folder: Path) -> dict[str, Any]:
    """The lazy slices, as from `open_weights`."""
    tensors = open_weights(folder)
    if is_multimodal(folder):
        tensors = {
            ours + name.removeprefix(theirs): stored
            for ours, theirs in _prefixes(tensors).items()
            for name, stored in tensors.items()
            if name.startswith(theirs)
        }
    tensors = dict(item for name, stored in tensors.items() for item in _by_expert(name, stored))
    if _model_type(folder) in ("mixtral", "minimax_m2"):  # which transformers 5 renames as it fuses experts
        return {_as_mixtral(name): stored for name, stored in tensors.items()}
    return tensors


def write_model(folder: Path, tensors: Iterable[tuple[str, Tensor]], base: Callable[[], Path]) -> None:
    """Add the weights to a folder that has its config. If that is multimodal, `base` has the rest of them."""
    write_weights(folder, _with_other_weights(tensors, base()) if is_multimodal(folder) else tensors)


def _with_other_weights(tensors: Iterable[tuple[str, Tensor]], base: Path) -> Iterator[tuple[str, Tensor]]:
    """A whole multimodal model: a language model's tensors as `base` names them, and the rest of `base`."""
    stored = open_weights(base)
    prefixes = _prefixes(stored)
    for name, tensor in tensors:
        start, _, rest = name.partition(".")
        yield prefixes[f"{start}."] + rest, tensor
    yield from (
        (name, each[...]) for name, each in stored.items() if not name.startswith((*prefixes.values(),))
    )


def _model_type(folder: Path) -> str | None:
    file = folder / "config.json"
    return json.loads(file.read_bytes()).get("model_type") if file.exists() else None


def _prefixes(stored: dict[str, Any]) -> dict[str, str]:
    first, second = _PREFIXES
    return first if any(name.startswith(first["model."]) for name in stored) else second


@dataclass(frozen=True)
class _Expert:
    """Stands in for a lazy slice: some rows of one expert, in a tensor that holds them all."""

    stored: Any  # (experts, outputs, inputs)
    expert: int
    start: int
    rows: int

    def get_shape(self) -> list[int]:
        return [self.rows, self.stored.get_shape()[2]]

    def __getitem__(self, index: Any) -> Tensor:
        return self.stored[self.expert, self.start : self.start + self.rows][index]


def _by_expert(name: str, stored: Any) -> Iterator[tuple[str, Any]]:
    if not (match := _FUSED_EXPERTS.fullmatch(name)):
        yield name, stored
        return
    (count, outputs, _), parts = stored.get_shape(), match[2].split("_")
    rows = outputs // len(parts)
    for expert in range(count):
        for at, part in enumerate(parts):
            yield (
                f"{match[1]}.mlp.experts.{expert}.{part}_proj.weight",
                _Expert(stored, expert, at * rows, rows),
            )


def _as_mixtral(name: str) -> str:
    return ".".join(_MIXTRAL.get(part, part) for part in name.split("."))
