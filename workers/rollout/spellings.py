"""For families without a port: the config keys by which vLLM 0.26 learns what transformers' code implies."""

from collections.abc import Callable
from typing import Any

from transformers import PreTrainedConfig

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


# By model_type.
SPELLINGS: dict[str, Callable[[PreTrainedConfig], dict[str, Any]]] = {
    "axk1": lambda _: _SIGMOID_WITH_BIAS,
    "hunyuan_v1_dense": lambda _: {"use_qk_norm": True},
    "hunyuan_v1_moe": _hunyuan_moe,
    "hy_v3": _hy_v3,
    "laguna": lambda config: {"mlp_only_layers": _dense_layers(config)},
    "mimo_v2_flash": _mimo,
    "phi": lambda config: {"n_inner": config.intermediate_size},
}
