"""Which architectures have a port. Checking a config loads no Megatron."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from models import gptq
from models.errors import UserError
from models.families import gpt2, gpt_neox, llama
from models.families.blueprint import Blueprint

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

    from models.parallel.stage import Stage

# By model_type. Each raises a UserError for an option that it does not cover.
FAMILIES: dict[str, Callable[["PreTrainedConfig"], Blueprint]] = {
    "llama": llama.llama,
    "qwen2": llama.qwen2,
    "qwen3": llama.qwen3,
    "mistral": llama.mistral,
    "granite": llama.granite,
    "nemotron": llama.nemotron,
    "gpt2": gpt2.gpt2,
    "gpt_neox": gpt_neox.gpt_neox,
}


def is_quantised(config: "PreTrainedConfig") -> bool:
    return bool(getattr(config, "quantization_config", None))


def unsupported(config: "PreTrainedConfig") -> str | None:
    """What keeps this model from running on a port, if anything."""
    if config.model_type not in FAMILIES:
        return f"model_type {config.model_type!r} is not supported; the supported are {', '.join(FAMILIES)}"
    if is_quantised(config) and (reason := gptq.unsupported(config.quantization_config)):
        return reason
    try:
        FAMILIES[config.model_type](config)
    except UserError as error:
        return str(error)
    return None


def require_supported(config: "PreTrainedConfig", key: str) -> None:
    if reason := unsupported(config):
        raise UserError(f"{key}: {reason}")


def stage_class(config: "PreTrainedConfig") -> type["Stage"]:
    from models.llama.model import Model

    return Model
