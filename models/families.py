"""Which architectures have a port. Checking a config loads no Megatron."""

from importlib import import_module
from typing import TYPE_CHECKING

from models.errors import UserError

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

    from models.parallel.stage import Stage

# model_type -> a package with `options.unsupported(config)` and `model.Model`
FAMILIES = {"llama": "models.llama"}


def unsupported(config: "PreTrainedConfig") -> str | None:
    """What keeps this model from running here, if anything."""
    if config.model_type not in FAMILIES:
        return f"model_type {config.model_type!r} is not supported; the supported are {', '.join(FAMILIES)}"
    if getattr(config, "quantization_config", None):
        return "quantization_config is not supported; use the unquantised weights"
    return import_module(f"{FAMILIES[config.model_type]}.options").unsupported(config)


def require_supported(config: "PreTrainedConfig", key: str) -> None:
    if reason := unsupported(config):
        raise UserError(f"{key}: {reason}")


def stage_class(config: "PreTrainedConfig") -> type["Stage"]:
    return import_module(f"{FAMILIES[config.model_type]}.model").Model
