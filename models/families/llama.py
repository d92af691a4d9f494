"""Llama, and the dense families that keep most of its names."""

from dataclasses import replace
from typing import TYPE_CHECKING

from models.errors import UserError
from models.families.blueprint import ACTIVATIONS, Blueprint, Names, Recurrence, mrope, require, rotary_share

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

QK_NORMS = ("self_attn.q_norm", "self_attn.k_norm")


def unbiased(config: "PreTrainedConfig", partial: bool = False, mscale: bool = False) -> Blueprint:
    return Blueprint(
        config.rms_norm_eps,
        activation=require(config, "hidden_act", "silu"),
        rotary_share=rotary_share(config, partial, mscale=mscale),
    )


def llama(config: "PreTrainedConfig") -> Blueprint:
    bias = config.attention_bias
    return replace(unbiased(config), qkv_bias=bias, attention_out_bias=bias, mlp_bias=config.mlp_bias)


def qwen2(config: "PreTrainedConfig") -> Blueprint:
    require(config, "use_sliding_window", False)  # it is for some layers only, which vLLM 0.26 refuses
    return replace(unbiased(config), qkv_bias=True)


def qwen3(config: "PreTrainedConfig") -> Blueprint:
    names, bias = Names(qk_norms=QK_NORMS), config.attention_bias
    return replace(qwen2(config), names=names, qkv_bias=bias, attention_out_bias=bias)


def mistral(config: "PreTrainedConfig") -> Blueprint:
    require(config, "layer_types", None)  # vLLM would follow them, and transformers would not
    return replace(unbiased(config), window=config.sliding_window)


def ministral3(config: "PreTrainedConfig") -> Blueprint:
    require(config, "layer_types", None)
    rope = config.rope_parameters
    if rope.get("mscale") != rope.get("mscale_all_dim"):
        raise UserError(
            "YaRN's mscale and mscale_all_dim must be equal, or vLLM and transformers would differ"
        )
    growth = rope.get("llama_4_scaling_beta"), rope.get("original_max_position_embeddings")
    if None in growth:
        raise UserError("rope_parameters must have llama_4_scaling_beta and original_max_position_embeddings")
    return replace(unbiased(config, mscale=True), window=config.sliding_window, query_growth=growth)


def smollm3(config: "PreTrainedConfig") -> Blueprint:
    require(config, "use_sliding_window", False)
    unrotated = tuple(layer for layer, rotated in enumerate(config.no_rope_layers) if not rotated)
    return replace(llama(config), unrotated_layers=unrotated)


def olmo2(config: "PreTrainedConfig") -> Blueprint:
    """Its norms follow the blocks."""
    names = Names(
        attention_norm=None,
        qk_norms=QK_NORMS,
        attention_out_norm="post_attention_layernorm",
        mlp_norm=None,
        mlp_out_norm="post_feedforward_layernorm",
    )
    require(config, "attention_bias", False)
    return replace(unbiased(config), names=names, qk_norms_span_heads=True)


def olmo3(config: "PreTrainedConfig") -> Blueprint:
    return replace(olmo2(config), layer_types=tuple(config.layer_types), window=config.sliding_window)


def gemma3(config: "PreTrainedConfig") -> Blueprint:
    require(config, "final_logit_softcapping", None)
    require(config, "attn_logit_softcapping", None)
    require(config, "use_bidirectional_attention", False, None)
    names = Names(
        qk_norms=QK_NORMS,
        attention_out_norm="post_attention_layernorm",
        mlp_norm="pre_feedforward_layernorm",
        mlp_out_norm="post_feedforward_layernorm",
    )
    return Blueprint(
        config.rms_norm_eps,
        names,
        norm="rms_plus_one",
        activation=require(config, "hidden_activation", "gelu_pytorch_tanh"),
        qkv_bias=config.attention_bias,
        attention_out_bias=config.attention_bias,
        rotary_share=rotary_share(config, partial=False),
        layer_types=tuple(config.layer_types),
        window=config.sliding_window,
        attention_scale=config.query_pre_attn_scalar**-0.5,
        embedding_scale=config.hidden_size**0.5,
    )


def qwen3_5(config: "PreTrainedConfig") -> Blueprint:
    require(config, "attention_bias", False)
    heads = config.linear_num_key_heads, config.linear_num_value_heads
    widths = config.linear_key_head_dim, config.linear_value_head_dim, config.linear_conv_kernel_dim
    return replace(
        unbiased(config, partial=True),
        names=Names(qk_norms=QK_NORMS),
        norm="rms_plus_one",
        layer_types=tuple(config.layer_types),
        mrope=mrope(config, (11, 11, 10), interleaved=True),
        gated_attention=True,
        recurrence=Recurrence("delta_rule", *heads, *widths),
    )


def granite(config: "PreTrainedConfig") -> Blueprint:
    return replace(
        llama(config),
        attention_scale=config.attention_multiplier,
        embedding_multiplier=config.embedding_multiplier,
        residual_multiplier=config.residual_multiplier,
        logits_divisor=config.logits_scaling,
    )


def nemotron(config: "PreTrainedConfig") -> Blueprint:
    return Blueprint(
        config.norm_eps,
        Names(mlp_in=("mlp.up_proj",)),
        norm="layer_plus_one",
        activation=require(config, "hidden_act", *ACTIVATIONS),
        qkv_bias=config.attention_bias,
        attention_out_bias=config.attention_bias,
        mlp_bias=config.mlp_bias,
        rotary_share=rotary_share(config, partial=True, types=("default", "linear")),  # as far as vLLM goes
    )
