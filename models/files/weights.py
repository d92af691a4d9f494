"""Weight files in Hugging Face's safetensors layout, single or sharded."""

import hashlib
import json
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from models.errors import UserError
from models.files import gptq, scaled
from models.files.storage import is_inside

VALUE_HEAD = "score.weight"  # as in transformers' models for sequence classification
ROUTER_BIAS = "e_score_correction_bias"
SINGLE_FILE, WEIGHT_FILES = "model.safetensors", "model*.safetensors"
# By how a name ends. Rounding a router's bias, or its table of experts by token, would change its choices.
_OWN_DTYPES = {ROUTER_BIAS: torch.float32, "expert_bias": torch.float32, "tid2eid": torch.int64}
_EXPERT = re.compile(r"\.experts\.\d")
_METHODS = ("gptq", "fp8", "mxfp4")
_PROBES, _PROBE_BYTES = 256, 4096
_INDEX = "model.safetensors.index.json"


def is_expert(name: str) -> bool:
    return bool(_EXPERT.search(name))


def dtype_of(name: str, dtype: torch.dtype) -> torch.dtype:
    """A tensor's type in a model of this `dtype`."""
    return _OWN_DTYPES.get(name.rpartition(".")[2], dtype)


def indexed_files(folder: Path) -> list[str]:
    """The names of the files that the folder's index lists, if it has one."""
    if not (path := folder / _INDEX).exists():
        return []
    try:
        files = sorted(set(json.loads(path.read_bytes())["weight_map"].values()))
        if outside := [file for file in files if not is_inside(file)]:
            raise ValueError(f"{outside[0]} is outside the folder")
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise UserError(f"cannot read the weights in {path}: {error}") from error
    return files


def weight_files(folder: Path) -> list[Path]:
    """Those that are there. The hub's index comes with the config, where only that is downloaded."""
    listed = [] if (folder / SINGLE_FILE).exists() else indexed_files(folder)
    return sorted({*folder.glob(WEIGHT_FILES), *filter(Path.exists, map(folder.joinpath, listed))})


def has_weights(folder: Path) -> bool:
    return bool(weight_files(folder))


def fingerprint(folder: Path) -> str:
    """Tells models apart wherever they lie, from their config and evenly spaced pieces of their weights."""
    digest = hashlib.sha256((folder / "config.json").read_bytes())
    for path in weight_files(folder):
        with path.open("rb") as file:
            size = path.stat().st_size
            for offset in range(0, size, max(_PROBE_BYTES, size // _PROBES)):
                digest.update(os.pread(file.fileno(), _PROBE_BYTES, offset))
    return digest.hexdigest()


def open_weights(folder: Path) -> dict[str, Any]:
    """Every tensor by name, as a lazy slice: indexing one reads only that part from the disk."""
    path = folder / SINGLE_FILE
    files = [SINGLE_FILE] if path.exists() else indexed_files(folder) or [SINGLE_FILE]
    try:
        tensors: dict[str, Any] = {}
        for file in files:
            opened = safe_open(path := folder / file, framework="pt")
            tensors |= {name: opened.get_slice(name) for name in opened.keys()}  # noqa: SIM118
        config = json.loads(path.read_bytes()) if (path := folder / "config.json").exists() else {}
    except (OSError, ValueError, KeyError, SafetensorError) as error:
        raise UserError(f"cannot read the weights in {path}: {error}") from error
    return _dequantised(tensors, config)


def unreadable_quantization(quantization: Mapping[str, Any]) -> str | None:
    if (method := quantization.get("quant_method")) not in _METHODS:
        return (
            f"quantization_config.quant_method {method!r} is not supported; it can be {', '.join(_METHODS)}. "
            "Use such a checkpoint, or the unquantised weights"
        )
    return gptq.unsupported(quantization) if method == "gptq" else None


def _dequantised(tensors: dict[str, Any], config: dict[str, Any]) -> dict[str, Any]:
    quantization = config.get("quantization_config") or config.get("text_config", {}).get(
        "quantization_config"
    )
    plain = tensors
    match (quantization or {}).get("quant_method"):
        case "gptq":
            plain = gptq.dequantised(tensors, quantization, transposed=config.get("model_type") == "gpt2")
        case "fp8":
            plain = scaled.from_fp8(tensors, quantization)
        case "mxfp4":
            plain = scaled.from_mxfp4(tensors)
    for name in (name for name, each in plain.items() if each is tensors.get(name) and scaled.is_fp8(each)):
        raise UserError(f"{name} is in FP8, and lacks its scales or a quantization_config in config.json")
    return plain


def stored_tensor(tensors: Mapping[str, Any], name: str, folder: Path) -> Any:
    # A model that was saved without its head has no prefix such as `transformer.` in its names.
    stored = tensors.get(name, tensors.get(name.partition(".")[2]))
    if stored is None:
        raise UserError(f"the weights in {folder} lack {name}")
    return stored


def copy_for(export: Path, stored: Any) -> Tensor:
    """A whole tensor as it is stored or, if it is quantised there, in the dtype that the export states."""
    if hasattr(stored, "get_dtype"):
        return stored[()]
    return stored[()].to(getattr(torch, json.loads((export / "config.json").read_bytes())["dtype"]))


def write_tensors(tensors: dict[str, Tensor], path: Path) -> None:
    """One safetensors file, with the mode of any other new file."""
    # safetensors 0.8 renames a temporary file into place, which only its owner can read.
    path.touch()
    mode = path.stat().st_mode
    save_file(tensors, path, metadata={"format": "pt"})
    path.chmod(mode)


def write_weights(folder: Path, tensors: Iterable[tuple[str, Tensor]], file_bytes: int = 2**31) -> None:
    """Holds one file's worth of tensors in memory at a time."""
    written: list[list[str]] = []
    pending: dict[str, Tensor] = {}
    total = 0

    def flush() -> None:
        write_tensors(pending, folder / f"part{len(written)}")
        written.append(list(pending))
        pending.clear()

    for name, tensor in tensors:
        if pending and sum(held.nbytes for held in pending.values()) + tensor.nbytes > file_bytes:
            flush()
        pending[name] = tensor.to("cpu", copy=True).contiguous()
        total += tensor.nbytes
    flush()

    weight_map: dict[str, str] = {}
    for index, names in enumerate(written):
        file = SINGLE_FILE if len(written) == 1 else f"model-{index + 1:05}-of-{len(written):05}.safetensors"
        (folder / f"part{index}").rename(folder / file)
        weight_map |= dict.fromkeys(names, file)
    if len(written) > 1:
        index_json = {"metadata": {"total_size": total}, "weight_map": weight_map}
        (folder / _INDEX).write_text(json.dumps(index_json, indent=2))
