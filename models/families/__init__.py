"""Which architectures have a port. Checking a config loads no Megatron."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Literal

from models.errors import UserError
from models.families import gemma4, gpt2, gpt_neox, hybrid, llama, moe, qwen_vl
from models.families.blueprint import Blueprint, Experts
from models.files.language_model import MULTIMODAL
from models.files.weights import unreadable_quantization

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
    "ministral3": llama.ministral3,
    "smollm3": llama.smollm3,
    "olmo2": llama.olmo2,
    "olmo3": llama.olmo3,
    "gemma3_text": llama.gemma3,
    "qwen3_5_text": llama.qwen3_5,
    "qwen2_5_vl_text": qwen_vl.qwen2_5_vl,
    "qwen3_vl_text": qwen_vl.qwen3_vl,
    "qwen3_vl_moe_text": qwen_vl.qwen3_vl_moe,
    "mixtral": moe.mixtral,
    "qwen2_moe": moe.qwen2_moe,
    "qwen3_moe": moe.qwen3_moe,
    "qwen3_5_moe_text": moe.qwen3_5_moe,
    "glm4_moe": moe.glm4_moe,
    "deepseek_v3": moe.deepseek_v3,
    "glm4_moe_lite": moe.glm4_moe_lite,
    "minimax_m2": moe.minimax_m2,
    "deepseek_v32": moe.deepseek_v32,
    "glm_moe_dsa": moe.glm_moe_dsa,
    "gemma4_text": gemma4.gemma4,
    "gemma4_unified_text": gemma4.gemma4,
    "qwen3_next": hybrid.qwen3_next,
    "kimi_linear": hybrid.kimi_linear,
    "nemotron_h": hybrid.nemotron_h,
}
# With an option that the port does not cover, these run under automatic tensor parallelism.
_ALSO_AUTOMATIC = ("ministral3", "smollm3", "olmo2", "olmo3", "gemma3_text", "qwen3_5_text")
_BIAS_STEP = 0.001  # DeepSeek-V3's


def is_quantised(config: "PreTrainedConfig") -> bool:
    return bool(getattr(config, "quantization_config", None))


def is_ported(config: "PreTrainedConfig") -> bool:
    if config.model_type in _ALSO_AUTOMATIC:
        return not uncovered(config)
    return config.model_type in FAMILIES


def blueprint_of(config: "PreTrainedConfig") -> Blueprint | None:
    """`None` for a model without a port."""
    return FAMILIES[config.model_type](config) if is_ported(config) else None


def experts_of(config: "PreTrainedConfig") -> Experts | None:
    """`None` unless the model is ported, and has experts in some layer."""
    family = blueprint_of(config)
    return family.experts if family and family.experts and family.experts.layers else None


def balancing_of(config: "PreTrainedConfig", asked: float | Literal["auto"], adapted: bool) -> float:
    """The step of the routers' biases or, where they have none, the weight of the auxiliary loss."""
    if asked != "auto":
        return asked
    if adapted or not (experts := experts_of(config)):
        return 0
    return _BIAS_STEP if experts.groups else getattr(config, "router_aux_loss_coef", None) or 0


def state_tokens(config: "PreTrainedConfig") -> int:
    """About how many tokens' activations take as much memory as one state of its linear attention."""
    family = blueprint_of(config)
    return -(-family.recurrence.key_dim // 8) if family and family.recurrence else 0


def is_transposed(config: "PreTrainedConfig") -> bool:
    """Whether its files hold linear weights as (inputs, outputs), as GPT-2's do."""
    return is_ported(config) and FAMILIES[config.model_type](config).transposed


def uncovered(config: "PreTrainedConfig") -> str | None:
    """The option of this model that its family's port does not cover, if there is one."""
    try:
        if config.model_type in FAMILIES:
            FAMILIES[config.model_type](config)
    except UserError as error:
        return str(error)
    return None


def unsupported(config: "PreTrainedConfig") -> str | None:
    """What keeps this model from running on a port, if anything."""
    if config.model_type not in FAMILIES:
        return f"model_type {config.model_type!r} has no port"
    return uncovered(config) or unreadable(config)


def unreadable(config: "PreTrainedConfig") -> str | None:
    return unreadable_quantization(config.quantization_config) if is_quantised(config) else None


def require_supported(config: "PreTrainedConfig", key: str) -> None:
    """Refuse a policy or critic that can run neither on a port nor under automatic tensor parallelism."""
    if hasattr(config, "text_config") and not hasattr(config, "hidden_size"):
        raise UserError(
            f"{key}: model_type {config.model_type!r} is multimodal, and of those only "
            f"{', '.join(MULTIMODAL)} are supported"
        )
    if reason := unsupported(config) if is_ported(config) else unreadable(config):
        raise UserError(f"{key}: {reason}")
    if not is_ported(config):
        from models.automatic.support import untrainable

        if reason := untrainable(config):
            raise UserError(
                f"{key}: model_type {config.model_type!r} is not supported: {reason}. "
                f"There are ports of {', '.join(FAMILIES)}"
            )
