"""Which architectures have a port. Checking a config loads no Megatron."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from models.errors import UserError
from models.families import gpt2, gpt_neox, llama
from models.families.blueprint import Blueprint
from models.files import gptq

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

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


def is_ported(config: "PreTrainedConfig") -> bool:
    return config.model_type in FAMILIES


def is_transposed(config: "PreTrainedConfig") -> bool:
    """Whether its files hold linear weights as (inputs, outputs), as GPT-2's do."""
    return is_ported(config) and FAMILIES[config.model_type](config).transposed


def unsupported(config: "PreTrainedConfig") -> str | None:
    """What keeps this model from running on a port, if anything."""
    if not is_ported(config):
        return f"model_type {config.model_type!r} has no port"
    try:
        FAMILIES[config.model_type](config)
    except UserError as error:
        return str(error)
    return unreadable(config)


def unreadable(config: "PreTrainedConfig") -> str | None:
    return gptq.unsupported(config.quantization_config) if is_quantised(config) else None


def require_supported(config: "PreTrainedConfig", key: str) -> None:
    """Refuse a policy or critic that can run neither on a port nor under automatic tensor parallelism."""
    if reason := unsupported(config) if is_ported(config) else unreadable(config):
        raise UserError(f"{key}: {reason}")
    if not is_ported(config):
        from models.automatic.support import untrainable

        if reason := untrainable(config):
            raise UserError(
                f"{key}: model_type {config.model_type!r} is not supported: {reason}. "
                f"Use a dense decoder-only model; there are ports of {', '.join(FAMILIES)}"
            )
