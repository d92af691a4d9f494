"""Llama, and the families that keep its names."""

from dataclasses import replace
from typing import TYPE_CHECKING

from models.families.blueprint import ACTIVATIONS, Blueprint, Names, require, rotary_share

if TYPE_CHECKING:
    from transformers import PreTrainedConfig


def _unbiased(config: "PreTrainedConfig") -> Blueprint:
    return Blueprint(
        config.rms_norm_eps,
        activation=require(config, "hidden_act", "silu"),
        rotary_share=rotary_share(config, partial=False),
    )


def llama(config: "PreTrainedConfig") -> Blueprint:
    bias = config.attention_bias
    return replace(_unbiased(config), qkv_bias=bias, attention_out_bias=bias, mlp_bias=config.mlp_bias)


def qwen2(config: "PreTrainedConfig") -> Blueprint:
    require(config, "use_sliding_window", False)  # it is for some layers only, which vLLM 0.26 refuses
    return replace(_unbiased(config), qkv_bias=True)


def qwen3(config: "PreTrainedConfig") -> Blueprint:
    names, bias = Names(qk_norms=("self_attn.q_norm", "self_attn.k_norm")), config.attention_bias
    return replace(qwen2(config), names=names, qkv_bias=bias, attention_out_bias=bias)


def mistral(config: "PreTrainedConfig") -> Blueprint:
    require(config, "layer_types", None)  # vLLM would follow them, and transformers would not
    return replace(_unbiased(config), window=config.sliding_window)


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
