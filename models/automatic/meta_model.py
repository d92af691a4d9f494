"""A transformers model without its weights. This loads no Megatron."""

from typing import Any

import torch
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer

from models.files.source import without_quantization


def meta_model(kind: Any, config: PreTrainedConfig, dtype: torch.dtype = torch.float32) -> PreTrainedModel:
    """Parameters are on the meta device. Buffers are real, since no file holds the computed ones."""

    def to_meta(module: nn.Module, name: str, parameter: nn.Parameter) -> nn.Parameter:
        return parameter if parameter.is_meta else nn.Parameter(parameter.to("meta"), parameter.requires_grad)

    build = getattr(kind, "from_config", None) or kind._from_config
    # transformers 5.17's default attention leaves the cap out.
    options = {"attn_implementation": "eager"} if getattr(config, "attn_logit_softcapping", None) else {}
    with nn.modules.module.register_module_parameter_registration_hook(to_meta):  # type: ignore[arg-type]
        return build(without_quantization(config), dtype=dtype, **options).eval()


def outline(kind: Any, config: PreTrainedConfig) -> PreTrainedModel:
    """A model that is only looked at. Nothing of it is allocated, not even for a moment."""
    with torch.device("meta"):
        return meta_model(kind, config)


def decoder_layers(model: nn.Module) -> list[nn.Module]:
    return [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)]


def body_of(model: nn.Module) -> nn.Module | None:
    """A language model without its head. transformers' `base_model` misses it in Llama 4."""
    return next((child for child in model.children() if decoder_layers(child)), None)
