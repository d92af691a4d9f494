"""The families with a mixture of experts."""

from dataclasses import replace
from math import log
from typing import TYPE_CHECKING

from models.errors import UserError
from models.families import llama
from models.families.blueprint import Blueprint, Experts, Latent, Names, Sparse, require
from models.files.weights import ROUTER_BIAS

if TYPE_CHECKING:
    from transformers import PreTrainedConfig


def mixtral(config: "PreTrainedConfig") -> Blueprint:
    return replace(llama.mistral(config), experts=_mixtral_experts(config))


def minimax_m2(config: "PreTrainedConfig") -> Blueprint:
    blueprint = llama.unbiased(config, partial=True)
    require(config, "tie_word_embeddings", False)
    # vLLM follows these four, and transformers does not.
    require(config, "rotary_dim", int(config.head_dim * blueprint.rotary_share), None)
    require(config, "scoring_func", "sigmoid", None)
    require(config, "use_routing_bias", True, None)
    require(config, "attention_bias", False, None)
    experts = replace(_mixtral_experts(config), groups=1, chosen_groups=1, router_bias=ROUTER_BIAS)
    return replace(blueprint, names=Names(qk_norms=llama.QK_NORMS), qk_norms_span_heads=True, experts=experts)


def qwen3_moe(config: "PreTrainedConfig") -> Blueprint:
    return replace(llama.qwen3(config), experts=qwen_experts(config, config.norm_topk_prob))


def qwen2_moe(config: "PreTrainedConfig") -> Blueprint:
    require(config, "qkv_bias", True)
    experts = qwen_experts(config, config.norm_topk_prob)
    return replace(llama.qwen2(config), experts=with_gated_shared_expert(experts, config))


def qwen3_5_moe(config: "PreTrainedConfig") -> Blueprint:
    sizes = config.num_experts, config.num_experts_per_tok, config.moe_intermediate_size
    experts = Experts(*sizes, tuple(range(config.num_hidden_layers)), normalised=True)
    return replace(llama.qwen3_5(config), experts=with_gated_shared_expert(experts, config))


def glm4_moe(config: "PreTrainedConfig") -> Blueprint:
    return replace(
        llama.unbiased(config, partial=True),
        names=Names(qk_norms=llama.QK_NORMS if config.use_qk_norm else ()),
        qkv_bias=config.attention_bias,
        experts=_deepseek_experts(config, config.first_k_dense_replace),
    )


def deepseek_v3(config: "PreTrainedConfig") -> Blueprint:
    require(config, "rope_interleave", True)
    require(config, "index_topk", None)  # with which vLLM's attention would be sparse
    return _with_latent_attention(config, config.first_k_dense_replace)


def glm4_moe_lite(config: "PreTrainedConfig") -> Blueprint:
    require(config, "index_topk", None)
    require(config, "tie_word_embeddings", False)
    return _with_latent_attention(config, dense_layers_of(config))


def deepseek_v32(config: "PreTrainedConfig") -> Blueprint:
    # vLLM follows these two, and in this family transformers does not.
    require(config, "index_topk_freq", 1, None)
    require(config, "index_topk_pattern", None)
    return _with_sparse_attention(config, tuple(range(config.num_hidden_layers)), rotates_pairs=False)


def glm_moe_dsa(config: "PreTrainedConfig") -> Blueprint:
    kinds = config.indexer_types[: config.num_hidden_layers]
    if len(kinds) < config.num_hidden_layers or kinds[0] == "shared":
        raise UserError("indexer_types must name every layer, and the first must be full")
    layers = tuple(layer for layer, kind in enumerate(kinds) if kind != "shared")
    return _with_sparse_attention(config, layers, rotates_pairs=True)


def _with_sparse_attention(
    config: "PreTrainedConfig", layers: tuple[int, ...], rotates_pairs: bool
) -> Blueprint:
    require(config, "tie_word_embeddings", False)
    require(config, "indexer_rope_interleave", rotates_pairs, None)
    sparse = Sparse(config.index_topk, config.index_n_heads, config.index_head_dim, layers, rotates_pairs)
    return replace(_with_latent_attention(config, dense_layers_of(config)), sparse=sparse)


def _with_latent_attention(config: "PreTrainedConfig", dense_layers: int) -> Blueprint:
    require(config, "attention_bias", False)
    require(config, "rope_interleave", True, None)
    require(config, "num_key_value_heads", config.num_attention_heads)
    # vLLM follows these three, and transformers does not.
    require(config, "topk_method", "noaux_tc", None)
    require(config, "scoring_func", "sigmoid", None)
    require(config, "moe_layer_freq", 1, None)
    head = config.qk_rope_head_dim, config.qk_nope_head_dim
    if config.v_head_dim > sum(head):
        raise UserError("v_head_dim is larger than a key's head, which is not supported")
    rope, scale = config.rope_parameters, sum(head) ** -0.5
    if rope["rope_type"] not in ("default", "yarn"):
        raise UserError(f"rope_type {rope['rope_type']!r} is not supported; it can be default, yarn")
    blueprint = llama.unbiased(config, mscale=True)
    if rope["rope_type"] == "yarn":
        scale *= (1 + 0.1 * rope.get("mscale_all_dim", 0) * log(max(rope["factor"], 1))) ** 2
    latent = Latent(config.q_lora_rank, config.kv_lora_rank, *head, config.v_head_dim)
    experts = _deepseek_experts(config, dense_layers)
    return replace(blueprint, attention_scale=scale, latent=latent, experts=experts)


def dense_layers_of(config: "PreTrainedConfig") -> int:
    """transformers lists each layer's kind, and vLLM counts the dense ones at the start."""
    kinds = config.mlp_layer_types
    count = kinds.count("dense")
    if "dense" in kinds[count:]:
        raise UserError("mlp_layer_types must have its dense layers first, or vLLM would differ")
    if count < len(kinds):
        require(config, "first_k_dense_replace", count, None)
    return count


def _mixtral_experts(config: "PreTrainedConfig") -> Experts:
    sizes = config.num_local_experts, config.num_experts_per_tok, config.intermediate_size
    layers = tuple(range(config.num_hidden_layers))
    return Experts(*sizes, layers, True, block="block_sparse_moe", projections=("w1", "w3", "w2"))


def qwen_experts(config: "PreTrainedConfig", normalised: bool) -> Experts:
    step, dense = config.decoder_sparse_step, config.mlp_only_layers
    layers = tuple(layer for layer in range(step - 1, config.num_hidden_layers, step) if layer not in dense)
    sizes = config.num_experts, config.num_experts_per_tok, config.moe_intermediate_size
    return Experts(*sizes, layers, normalised)


def with_gated_shared_expert(experts: Experts, config: "PreTrainedConfig") -> Experts:
    width = config.shared_expert_intermediate_size
    return replace(experts, shared="shared_expert", shared_width=width, shared_gate="shared_expert_gate")


def _deepseek_experts(config: "PreTrainedConfig", dense_layers: int) -> Experts:
    width = config.moe_intermediate_size
    return Experts(
        *(config.n_routed_experts, config.num_experts_per_tok, width),
        layers=tuple(range(dense_layers, config.num_hidden_layers)),
        normalised=config.norm_topk_prob,
        shared="shared_experts" if config.n_shared_experts else None,
        shared_width=width * config.n_shared_experts,
        groups=config.n_group,
        chosen_groups=config.topk_group,
        multiplier=config.routed_scaling_factor,
    )
