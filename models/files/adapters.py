"""Adapters over a frozen model, and their files. The tensors have PEFT's names throughout."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from models.files.language_model import language_module
from models.files.tower import TOWER, is_tower
from models.files.weights import VALUE_HEAD, dtype_of, write_tensors

FOLDER = "adapter"  # within an export
SOFT_PROMPT = "prompt_embeddings"
_CONFIG, _PREFIX = "adapter_config.json", "base_model.model."


@dataclass(frozen=True)
class Lora:
    rank: int
    alpha: float
    seed: int


@dataclass(frozen=True)
class SoftPrompt:
    ids: tuple[int, ...]  # it starts as the embeddings of these tokens


type Adapter = Lora | SoftPrompt


def prefix_length(adapter: Adapter | None) -> int:
    return len(adapter.ids) if isinstance(adapter, SoftPrompt) else 0


def lora_names(weight: str) -> tuple[str, str]:
    """The factors A and B that adapt this weight."""
    module = _PREFIX + weight.removesuffix(".weight")
    return f"{module}.lora_A.weight", f"{module}.lora_B.weight"


def is_lora(name: str) -> bool:
    return name.startswith(_PREFIX)


def is_trained(name: str) -> bool:
    return is_lora(name) or is_tower(name) or name in (SOFT_PROMPT, VALUE_HEAD)


def merge(weight: Tensor, a: Tensor, b: Tensor, scale: float, transposed: bool) -> Tensor:
    left, right = (a.T, b.T) if transposed else (b, a)
    exact = weight.float().addmm(left.float(), right.float(), alpha=scale)
    return stochastically_rounded(exact, weight.dtype)


def stochastically_rounded(exact: Tensor, dtype: torch.dtype) -> Tensor:
    """Float32 weights, which this overwrites, in `dtype`.

    A weight lies on bfloat16's grid, so the nearest value would lose a small change entirely. Noise in the
    16 bits that are cut off keeps it on average.
    """
    if dtype == torch.bfloat16:
        generator = torch.Generator(exact.device).manual_seed(0)
        noise = torch.empty_like(exact, dtype=torch.int32).random_(2**16, generator=generator)
        exact.view(torch.int32).add_(noise).bitwise_and_(-(2**16))
    return exact.to(dtype)


def peft_config(adapter: Adapter, transposed: bool) -> dict[str, Any]:
    if isinstance(adapter, SoftPrompt):
        return {"peft_type": "PROMPT_TUNING", "num_virtual_tokens": len(adapter.ids)}
    return {"peft_type": "LORA", "r": adapter.rank, "lora_alpha": adapter.alpha, "fan_in_fan_out": transposed}


def describe(folder: Path, adapter: Adapter, base: str, transposed: bool, commit: str | None = None) -> None:
    """Begin PEFT's config in an export. `write_adapter` adds what the tensors tell."""
    config: dict[str, Any] = {
        "base_model_name_or_path": base,
        "revision": commit,  # of a base on the hub
        "task_type": "CAUSAL_LM",
        "inference_mode": True,
    }
    config |= peft_config(adapter, transposed)
    (folder / FOLDER).mkdir(exist_ok=True)
    (folder / FOLDER / _CONFIG).write_text(json.dumps(config, indent=2))


def read_description(folder: Path) -> dict[str, Any] | None:
    file = folder / FOLDER / _CONFIG
    return json.loads(file.read_bytes()) if file.exists() else None


def write_adapter(folder: Path, trained: Iterable[tuple[str, Tensor]]) -> None:
    tensors = {name: tensor.to("cpu", copy=True).contiguous() for name, tensor in trained}
    if module := language_module(folder):  # PEFT knows the modules by their names in transformers' model
        text, whole = f"{_PREFIX}model.", f"{_PREFIX}model.{module}."
        tensors = {name.replace(text, whole): tensor for name, tensor in tensors.items()}
    config = read_description(folder)
    assert config, "describe comes first"
    if SOFT_PROMPT in tensors:
        config |= {"token_dim": tensors[SOFT_PROMPT].shape[1], "num_transformer_submodules": 1}
    else:
        modules = {name.removeprefix(_PREFIX).rpartition(".lora_")[0] for name in filter(is_lora, tensors)}
        # For all of a layer's experts at once, since transformers fuses them, and PEFT then their factors.
        config["target_modules"] = sorted({re.sub(r".*\.experts\.\d+", "experts", each) for each in modules})
    if VALUE_HEAD in tensors:
        tensors[_PREFIX + VALUE_HEAD] = tensors.pop(VALUE_HEAD)
        config |= {"task_type": "SEQ_CLS", "modules_to_save": [VALUE_HEAD.removesuffix(".weight")]}
    if towers := sorted({name.split(".")[1] for name in tensors if is_tower(name)}):
        tensors = {name.replace(TOWER, f"{_PREFIX}model.", is_tower(name)): x for name, x in tensors.items()}
        config["modules_to_save"] = [*config.get("modules_to_save", ()), *(f"model.{x}" for x in towers)]
    write_tensors(tensors, folder / FOLDER / "adapter_model.safetensors")
    (folder / FOLDER / _CONFIG).write_text(json.dumps(config, indent=2))


def merged(
    base: Iterable[tuple[str, Tensor]],
    trained: Mapping[str, Tensor],
    config: dict[str, Any],
    dtype: torch.dtype,
) -> Iterator[tuple[str, Tensor]]:
    """A whole model from its frozen weights and what was trained under LoRA."""
    for name, stored in base:
        weight, (a, b) = stored.to(dtype_of(name, dtype)), lora_names(name)
        if a in trained:
            scale = config["lora_alpha"] / config["r"]
            weight = merge(weight, trained[a], trained[b], scale, config["fan_in_fan_out"])
        yield name, weight
    yield from ((name, tensor) for name, tensor in trained.items() if not is_lora(name))
