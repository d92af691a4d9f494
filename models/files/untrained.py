"""Stored weights that only vLLM uses. They pass from a model's files into its export."""

import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from models.files.language_model import text_weights
from models.files.weights import has_weights, open_weights

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

PREDICTION_COUNTS = ("num_nextn_predict_layers", "num_mtp_layers", "mtp_num_hidden_layers")
_PREDICTION = re.compile(r"(model\.)?mtp[._]")
_LAYER = re.compile(r"model\.layers\.(\d+)\.(.*)")
_KEYS_AND_VALUES = ("self_attn.k_", "self_attn.v_")


def prediction_head(config: "PreTrainedConfig", folder: Path) -> dict[str, Any]:
    """The lazy slices of the model's layers for multi-token prediction, if its files have them."""
    tensors = open_weights(folder)
    return {name: tensors[name] for name in _predicting(config, folder, tensors)}


def untrained_weights(config: "PreTrainedConfig", folder: Path) -> dict[str, Any]:
    """The prediction head, and the key and value weights of Gemma's layers that share another's cache."""
    tensors = text_weights(folder) if has_weights(folder) else {}
    layers = config.num_hidden_layers
    sharing = range(layers - (getattr(config, "num_kv_shared_layers", 0) or 0), layers)
    unread = [name for name in tensors if _lies_in(name, sharing, _KEYS_AND_VALUES)]
    return {name: tensors[name] for name in (*_predicting(config, folder, tensors), *unread)}


def _predicting(config: "PreTrainedConfig", folder: Path, names: Iterable[str]) -> list[str]:
    """DeepSeek and GLM number these layers on from the model's own, so they fit only the stored depth."""
    stored, first = json.loads((folder / "config.json").read_bytes()), config.num_hidden_layers
    count = getattr(config, PREDICTION_COUNTS[0], 0) if stored.get("num_hidden_layers") == first else 0
    return [
        name
        for name in names
        if _PREDICTION.match(name) or _lies_in(name, range(first, first + (count or 0)))
    ]


def _lies_in(name: str, layers: range, modules: tuple[str, ...] = ("",)) -> bool:
    match = _LAYER.fullmatch(name)
    return bool(match and int(match[1]) in layers and match[2].startswith(modules))
