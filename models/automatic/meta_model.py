"""A transformers model without its weights, and where in the files those lie. This loads no Megatron."""

import copy
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import PrefixChange, WeightConverter, WeightRenaming, rename_source_key

from models.files.source import without_quantization
from models.files.weights import open_weights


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


def stored_names(model: PreTrainedModel) -> dict[str, str]:
    """For each of its tensors, the name that it has in files, and that vLLM knows."""
    rules = [
        rule
        for rule in get_model_conversion_mapping(model, add_legacy=False)
        if isinstance(rule, WeightRenaming)
    ]
    reverse = [rule.reverse_transform() for rule in reversed(rules) if not isinstance(rule, PrefixChange)]
    return {name: rename_source_key(name, reverse, [])[0] for name in model.state_dict()}


def unsliceable(model: PreTrainedModel) -> str | None:
    """Why a rank could not read its slices straight from the files, if so."""
    names = model.state_dict()
    for rule in get_model_conversion_mapping(model):
        if isinstance(rule, WeightConverter):
            reverse = copy.deepcopy(rule).reverse_transform()
            for name in (name for name in names if reverse.rename_source_key(name)[1]):
                return f"transformers assembles {name} from other tensors, so it cannot load shard by shard"
    return None


def open_for(model: PreTrainedModel, folder: Path) -> dict[str, Any]:
    """The lazy slices under the model's own names. A tied weight is found under each of them."""
    rules = [rule for rule in get_model_conversion_mapping(model) if isinstance(rule, WeightRenaming)]
    state, tensors = model.state_dict(keep_vars=True), {}
    for key, stored in open_weights(folder).items():
        name, _ = rename_source_key(key, rules, [], model.base_model_prefix, state)
        tensors[name if name in state else key] = stored
    by_tensor = {id(state[name]): stored for name, stored in tensors.items() if name in state}
    return {name: by_tensor[id(x)] for name, x in state.items() if id(x) in by_tensor} | tensors
