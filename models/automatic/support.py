"""What can be done with a model that has no port. This loads no Megatron."""

import torch
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, PreTrainedConfig
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_MASKED_LM_MAPPING_NAMES,
    MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING,
)

from models.automatic.meta_model import body_of, outline
from models.automatic.plan import plan_for
from models.files.weights import VALUE_HEAD, dtype_of

_SIZES = ("vocab_size", "hidden_size", "num_hidden_layers")


def untrainable(config: PreTrainedConfig) -> str | None:
    """Why this model cannot be a policy or a critic, or `None` if it can."""
    name = config.model_type
    if (
        name not in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
        or name in MODEL_FOR_MASKED_LM_MAPPING_NAMES
        or config.is_encoder_decoder
    ):
        return "it is no decoder-only language model"
    for size in (size for size in _SIZES if not isinstance(getattr(config, size, None), int)):
        return f"its config states no {size}"
    rope = getattr(config, "rope_parameters", None) or {}
    for each in (rope, *rope.values()):  # there may be one for each kind of layer
        if isinstance(each, dict) and each.get("rope_type") in ("dynamic", "longrope"):
            return f"rope_type {each['rope_type']!r} changes with the length, unlike in the sampler"
    try:
        model = outline(AutoModelForCausalLM, config)
    except Exception as error:
        return f"transformers cannot build it from this config: {error}"
    for path, module in model.named_modules():
        if path.endswith("encoder_attn") or getattr(module, "is_causal", None) is False:
            return f"it is no decoder-only language model, as {path} shows"
    if getattr(config, "zero_expert_num", 0):  # LongCat's
        return "transformers wants weights for its identity experts, which have none"
    for tensor, value in model.state_dict().items():
        if value.is_floating_point() != dtype_of(tensor, torch.float32).is_floating_point:
            return f"{tensor} is stored as {value.dtype}, which checkpoints and exports do not carry"
    if body_of(model) is None:
        return "its decoder layers cannot be told from its head"
    return None


def not_sharded(config: PreTrainedConfig, classifier: bool, tp: int) -> str | None:
    """A remark on what every tensor-parallel rank would hold whole, or `None` if there is nothing."""
    model = outline(AutoModelForSequenceClassification if classifier else AutoModelForCausalLM, config)
    return plan_for(model, tp).remark()


def has_plain_score_head(config: PreTrainedConfig) -> bool:
    """Whether transformers' classifier of this family is its decoder with our value head."""
    if type(config) not in MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING:
        return False
    model = outline(AutoModelForSequenceClassification, config)
    return [name for name in model.state_dict() if not name.startswith(f"{model.base_model_prefix}.")] == [
        VALUE_HEAD
    ]
