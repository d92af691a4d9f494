"""Qwen3-Next, Kimi Linear and Nemotron-H, in which most layers are recurrent."""

from dataclasses import replace
from math import inf
from typing import TYPE_CHECKING

from models.errors import UserError
from models.families import llama, moe
from models.families.blueprint import Blueprint, Experts, Latent, Names, Recurrence, require

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

_NEMOTRON_H = Names(
    embedding="backbone.embeddings",
    layers="backbone.layers",
    final_norm="backbone.norm_f",
    attention_norm="norm",
    qkv=("mixer.q_proj", "mixer.k_proj", "mixer.v_proj"),
    attention_out="mixer.o_proj",
    mlp_norm="norm",
    mlp_in=("mixer.up_proj",),
    mlp_out="mixer.down_proj",
)
_KDA_KEYS = {"head_dim", "num_heads", "short_conv_kernel_size", "kda_layers", "full_attn_layers"}


def qwen3_next(config: "PreTrainedConfig") -> Blueprint:
    require(config, "tie_word_embeddings", False)  # vLLM would leave the head without weights
    blueprint = llama.qwen3_5(config)
    assert blueprint.recurrence
    experts = moe.with_gated_shared_expert(moe.qwen_experts(config, config.norm_topk_prob), config)
    return replace(blueprint, recurrence=replace(blueprint.recurrence, by_key_head=True), experts=experts)


def kimi_linear(config: "PreTrainedConfig") -> Blueprint:
    require(config, "attention_bias", False)
    require(config, "tie_word_embeddings", False)  # transformers would not tie them
    require(config, "num_key_value_heads", config.num_attention_heads)
    require(config, "q_lora_rank", None)  # vLLM has no compressed queries here
    # vLLM follows these four, and transformers does not.
    require(config, "mla_use_nope", True, None)
    require(config, "moe_router_activation_func", "sigmoid", None)
    require(config, "use_grouped_topk", True, None)
    require(config, "moe_layer_freq", 1, None)
    for key in sorted(getattr(config, "linear_attn_config", {}).keys() - _KDA_KEYS):
        raise UserError(f"linear_attn_config.{key} is not supported, as vLLM and transformers ignore it")
    head = config.qk_rope_head_dim, config.qk_nope_head_dim
    if config.v_head_dim > sum(head):
        raise UserError("v_head_dim is larger than a key's head, which is not supported")
    layers = range(moe.dense_layers_of(config), config.num_hidden_layers)
    width, heads, head_dim = config.moe_intermediate_size, config.linear_num_heads, config.linear_head_dim
    experts = Experts(
        *(config.num_local_experts, config.num_experts_per_tok, width, tuple(layers), config.norm_topk_prob),
        block="block_sparse_moe",
        projections=("w1", "w3", "w2"),
        shared="shared_experts" if config.n_shared_experts else None,
        shared_width=width * config.n_shared_experts,
        groups=config.n_group,
        chosen_groups=config.topk_group,
        multiplier=config.routed_scaling_factor,
    )
    return Blueprint(
        config.rms_norm_eps,
        activation=require(config, "hidden_act", "silu"),
        rotary_share=0,
        layer_types=tuple(config.layer_types),
        latent=Latent(None, config.kv_lora_rank, *head, config.v_head_dim),
        recurrence=Recurrence("kda", heads, heads, head_dim, head_dim, config.linear_conv_kernel_dim),
        experts=experts,
    )


def nemotron_h(config: "PreTrainedConfig") -> Blueprint:
    require(config, "mamba_hidden_act", "silu")
    require(config, "sliding_window", None)  # vLLM would follow it, and transformers would not
    # Both ignore these four, which the models' own code follows.
    for key in "attention_bias", "residual_in_fp32", "tie_word_embeddings":
        require(config, key, False)
    require(config, "time_step_limit", (0, inf), [0, inf])
    sizes = config.n_groups, config.mamba_num_heads, config.ssm_state_size, config.mamba_head_dim
    return Blueprint(
        config.layer_norm_epsilon,
        _NEMOTRON_H,
        activation=require(config, "mlp_hidden_act", "relu2"),
        mlp_bias=config.mlp_bias,
        rotary_share=0,
        layer_types=tuple(config.layer_types),
        single_blocks=True,
        recurrence=Recurrence(
            "mamba2", *sizes, config.conv_kernel, bias=config.use_bias, filter_bias=config.use_conv_bias
        ),
        experts=_nemotron_experts(config) if "moe" in config.layer_types else None,
    )


def _nemotron_experts(config: "PreTrainedConfig") -> Experts:
    # With other values, vLLM and transformers would build different shared experts.
    require(config, "mlp_bias", False)
    require(config, "n_shared_experts", 1)
    return Experts(
        *(config.n_routed_experts, config.num_experts_per_tok, config.moe_intermediate_size),
        layers=tuple(layer for layer, kind in enumerate(config.layer_types) if kind == "moe"),
        normalised=config.norm_topk_prob,
        block="mixer",
        projections=("up_proj", "down_proj"),
        latent_width=config.moe_latent_size,
        shared="shared_experts",
        shared_projections=("up_proj", "down_proj"),
        shared_width=config.moe_shared_expert_intermediate_size,
        groups=config.n_group,
        chosen_groups=config.topk_group,
        multiplier=config.routed_scaling_factor,
    )
