"""The models that can be trained, but that vLLM 0.26 cannot sample from."""

from typing import TYPE_CHECKING

from models.errors import UserError
from models.families import blueprint_of, experts_of
from models.sizes import is_mixture

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

# By model_type, as `python -m tests.sweep` finds them.
_NOWHERE = {
    "bamba": "vLLM does not have it",
    "dbrx": "vLLM cannot load its experts",
    "deepseek_v4": "vLLM's attention for it takes only FP8 weights",
    "gpt_bigcode": "vLLM fails on its fused queries, keys and values",
    "inkling_text": "vLLM knows its weights only by their names in the multimodal checkpoint",
}
# Those without a port. A blueprint says it of the others.
_RECURRENT = (
    *("falcon_h1", "falcon_mamba", "granitemoehybrid", "jamba"),
    *("mamba", "mamba2", "olmo_hybrid", "zamba2"),
)
# vLLM cannot take a rejected token back out of their state.
_WITHOUT_DRAFTS = ("falcon_mamba", "jamba", "kimi_linear", "lfm2", "lfm2_moe", "mamba")


def unsamplable(config: "PreTrainedConfig", on_gpu: bool) -> str | None:
    if config.model_type in ("phi", "zamba2") and config.num_key_value_heads != config.num_attention_heads:
        return "vLLM gives it as many key-value heads as heads"
    if config.model_type == "mamba2" and config.n_groups > 1:
        return "vLLM normalises each of its n_groups alone, and transformers all together"
    if config.model_type == "mimo_v2_flash" and config.v_head_dim != config.head_dim and not on_gpu:
        return "vLLM needs a GPU for values that are narrower than its keys"
    return _NOWHERE.get(config.model_type)


def require_samplable(config: "PreTrainedConfig", on_gpu: bool) -> None:
    if reason := unsamplable(config, on_gpu):
        raise UserError(
            f"model.path: model_type {config.model_type!r} cannot be sampled from, since {reason}. "
            "rlhf sft and dpo take it"
        )


def unreplayable(config: "PreTrainedConfig") -> str | None:
    """Why the trainer cannot take the sampler's choice of experts, if so."""
    if not ((family := blueprint_of(config)) and experts_of(config)):
        return "the model is no ported mixture of experts"
    if family.window and "full_attention" not in family.layer_types:
        return "vLLM records no routes in a model whose every layer has a sliding_window"
    return None


def require_exact_drafts(config: "PreTrainedConfig", speculate: str | None) -> None:
    """In vLLM's `gdn_attn.py`, a step without a draft reads the state from before the last accepted one."""
    if speculate and config.model_type in _WITHOUT_DRAFTS:
        raise UserError(
            f"rollout.speculate: vLLM's layers for {config.model_type} take no drafts, so leave it out"
        )
    if speculate == "ngram" and "linear_attention" in (getattr(config, "layer_types", None) or ()):
        raise UserError(
            "rollout.speculate=ngram would give wrong samples for a model with linear attention, since vLLM "
            "loses accepted tokens from its state. Use a draft head, or leave it out"
        )


def require_cpu_kernels(config: "PreTrainedConfig", fp8: bool, speculates: bool) -> None:
    if fp8 and is_mixture(config):
        raise UserError("rollout.fp8 needs a GPU for a mixture of experts")
    family = blueprint_of(config)
    if speculates and (config.model_type in _RECURRENT or (family and family.recurrence)):
        raise UserError("rollout.speculate needs a GPU for a model with linear attention")
