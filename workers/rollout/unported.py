"""Where vLLM 0.26 would compute a family without a port otherwise than transformers, and what mends that."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig

from models.files.weights import ROUTER_BIAS

_SIGMOID_WITH_BIAS = {"topk_method": "noaux_tc", "scoring_func": "sigmoid", "moe_layer_freq": 1}


def _dense_layers(config: PreTrainedConfig) -> list[int]:
    return [layer for layer, kind in enumerate(config.mlp_layer_types) if kind == "dense"]


def _hunyuan_moe(config: PreTrainedConfig) -> dict[str, Any]:
    shared = {"use_mixed_mlp_moe": True, "num_shared_expert": 1}
    return {"use_qk_norm": True, "moe_intermediate_size": config.intermediate_size, **shared}


def _hy_v3(config: PreTrainedConfig) -> dict[str, Any]:
    return {
        "expert_hidden_dim": config.moe_intermediate_size,
        "first_k_dense_replace": len(_dense_layers(config)),
    }


def _laguna(config: PreTrainedConfig) -> dict[str, Any]:
    experts = {"mlp_only_layers": _dense_layers(config), "decoder_sparse_step": 1, "norm_topk_prob": True}
    return {"qkv_bias": config.attention_bias, **experts}


def _mimo(config: PreTrainedConfig) -> dict[str, Any]:
    full, sliding = config.rope_parameters["full_attention"], config.rope_parameters["sliding_attention"]
    return {
        "hybrid_layer_pattern": [int(kind == "sliding_attention") for kind in config.layer_types],
        "moe_layer_freq": [int(kind == "sparse") for kind in config.mlp_layer_types],
        "layernorm_epsilon": config.rms_norm_eps,
        "rope_theta": full["rope_theta"],
        "partial_rotary_factor": full["partial_rotary_factor"],
        "sliding_window_size": config.sliding_window,
        "add_swa_attention_sink_bias": True,
        "swa_rope_theta": sliding["rope_theta"],
        "swa_num_attention_heads": config.num_attention_heads,
        "swa_num_key_value_heads": 2 * config.num_key_value_heads,
        "swa_head_dim": config.head_dim,
        "swa_v_head_dim": config.v_head_dim,
    }


# By model_type: the config keys by which vLLM learns what transformers' code implies.
SPELLINGS: dict[str, Callable[[PreTrainedConfig], dict[str, Any]]] = {
    "axk1": lambda _: _SIGMOID_WITH_BIAS,
    "hunyuan_v1_dense": lambda _: {"use_qk_norm": True},
    "hunyuan_v1_moe": _hunyuan_moe,
    "hy_v3": _hy_v3,
    "laguna": _laguna,
    "llama4_text": lambda config: {"tunes_temperature": config.attn_temperature_tuning},
    "mimo_v2_flash": _mimo,
    "phi": lambda config: {"n_inner": config.intermediate_size},
}
# vLLM's own config classes for these fail on RoPE by kind of layer, so it must take transformers'.
WITH_TRANSFORMERS_CONFIG = ("laguna", "mellum")


def mend(module: Any) -> None:
    """One module of vLLM's model, before anything is compiled."""
    match type(module).__name__:
        case "BloomMLP":
            module.gelu_impl = nn.GELU(approximate="tanh")
        case "XIELU":  # which is in bfloat16 in any model
            module.to(torch.get_default_dtype())
        case "Llama4ForCausalLM":  # vLLM decides it by the length of the context
            for layer in module.model.layers:
                layer.self_attn.attn_temperature_tuning = module.config.tunes_temperature
        case "Gemma3nSelfDecoder":
            module.forward = _with_per_layer_embeddings(module, module.forward)
        case "LagunaMoE":
            module.experts.load_weights = partial(
                _load_with_bias, module.experts, module.experts.load_weights
            )
        case "OlmoHybridGatedDeltaNetAttention":  # vLLM marks each part of this weight, and ignores the mark
            load = module.conv1d.weight.weight_loader
            module.conv1d.weight.weight_loader = lambda weight, part: load(weight, part, part.shard_id)
        # These two norms have no effect, and transformers has no weights for them.
        case "AXK1DecoderLayer" if not module.is_layer_sparse:
            module.post_mlp_layernorm = nn.Identity()
        case "Gemma3nAttention" if module.is_kv_shared:
            module.k_norm = nn.Identity()


def _load_with_bias(
    experts: Any, load: Callable[..., Any], weights: Iterable[tuple[str, Tensor]]
) -> set[str]:
    """vLLM's loader of experts passes over a router's bias that is stored among them."""
    tensors = dict(weights)
    if (bias := tensors.pop(ROUTER_BIAS, None)) is None:
        return set(load(tensors.items()))
    experts.routed_experts.e_score_correction_bias.data.copy_(bias)
    return {ROUTER_BIAS, *load(tensors.items())}


def _with_per_layer_embeddings(decoder: Any, forward: Callable[..., Any]) -> Callable[..., Any]:
    """Only vLLM's multimodal class looks them up. Its language model alone would go without."""

    def with_them(input_ids: Tensor | None, per_layer_inputs: Tensor | None = None, **rest: Any) -> Any:
        if input_ids is not None:
            rows = decoder.get_per_layer_input_embeddings(input_ids)
            per_layer_inputs = rows.unflatten(1, (decoder.config.num_hidden_layers, -1))
        return forward(input_ids=input_ids, per_layer_inputs=per_layer_inputs, **rest)

    return with_them
