"""A tiny model of any family that both transformers and vLLM know."""

from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from transformers import CONFIG_MAPPING, AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from models.files import language_model
from tests import oracle
from tests.tiny import FAMILIES, MOE, MULTIMODAL, VOCAB, tiny_config, write_multimodal_model, write_tiny_model
from tests.tiny_vision import VISION, write_vision_model

PORTS = {each["model_type"]: each for each in (FAMILIES | MOE).values()} | {"llama": {}}
# A family gets those of these keys that it has.
SIZES = {
    **dict.fromkeys(("hidden_size", "word_embed_proj_dim", "embedding_size"), 128),
    **dict.fromkeys(("intermediate_size", "ffn_dim", "n_inner", "shared_intermediate_size"), 64),
    **dict.fromkeys(("moe_intermediate_size", "shared_expert_intermediate_size"), 32),
    **dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts", "num_attention_heads"), 4),
    **dict.fromkeys(("num_key_value_heads", "num_experts_per_tok"), 2),
    **dict.fromkeys(("vocab_size", "vocab_size_per_layer_input"), VOCAB),
    **dict.fromkeys(("head_dim", "global_head_dim", "hidden_size_per_layer_input"), 32),
    **{"num_hidden_layers": 4, "max_position_embeddings": 256, "sliding_window": 8, "rotary_dim": 16},
    **{"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2},
    **{"mamba_n_heads": 8, "mamba_d_head": 32, "mamba_d_state": 16, "mamba_d_ssm": 256},
    **{"mamba_chunk_size": 8, "q_lora_rank": 32, "kv_lora_rank": 32},
}
# What else a family needs to be whole at that size, or to use its own kinds of layer.
_TWO_KINDS = {"layer_types": ["sliding_attention", "full_attention"] * 2}
_LATENT = {"num_key_value_heads": 4, "head_dim": ..., "qk_nope_head_dim": 24, "qk_rope_head_dim": 8}
_LATENT |= {"v_head_dim": 16, "n_routed_experts": 8, "n_group": 2, "topk_group": 1}
_YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 64}
SPECIAL = {
    "afmoe": {"mup_enabled": True, "route_scale": 2.0},
    "axk1": _LATENT,
    "bamba": {"attn_layer_indices": [1, 3]},
    "cohere2_moe": {"num_shared_experts": 1},
    "dbrx": {"d_model": 128, "attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0}}
    | {"ffn_config": {"ffn_hidden_size": 64, "moe_num_experts": 4, "moe_top_k": 2}},
    "deepseek_v2": _LATENT
    | {"first_k_dense_replace": 1, "topk_method": "group_limited_greedy"}
    | {"rope_parameters": _YARN | {"mscale": 0.707, "mscale_all_dim": 0.707}, "routed_scaling_factor": 2.0},
    "deepseek_v4": {"num_key_value_heads": 1, "o_groups": 2, "o_lora_rank": 16, "partial_rotary_factor": 0.25}
    | {"index_n_heads": 8, "index_head_dim": 16, "index_topk": 512, "intermediate_size": ...}
    | {"compress_rates": {"compressed_sparse_attention": 2, "heavily_compressed_attention": 4}},
    "ernie4_5_moe": {"moe_layer_end_index": 3},
    "gemma3n_text": {"num_kv_shared_layers": 2, "activation_sparsity_pattern": [0.0] * 4, **_TWO_KINDS},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"] * 2},
    "hrm_text": {"num_hidden_layers": 2, "L_cycles": 2, "embedding_scale": 3.0},
    "inkling_text": {"swa_num_attention_heads": 4, "swa_num_key_value_heads": 2, "swa_head_dim": 32}
    | {"rel_extent": 16, "local_layer_ids": [0, 2]},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "use_mamba_kernels": False},
    "laguna": {"num_attention_heads_per_layer": [8, 4] * 2, "moe_routed_scaling_factor": 2.5, **_TWO_KINDS},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2, "block_dim": 128, "conv_dim": 128},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "llama4_text": {"intermediate_size_mlp": 64, "attention_chunk_size": 8, "floor_scale": 8}
    | {"interleave_moe_layer_step": 2, "num_experts_per_tok": 1},
    "mamba2": {"num_heads": 8, "state_size": 16, "n_groups": 1, "chunk_size": 8},
    "mellum": _TWO_KINDS,
    "mimo_v2_flash": {"v_head_dim": 32, "num_attention_heads": 8},
    "minicpm3": {"num_key_value_heads": 4, "head_dim": ...},
    "mpt": {"max_seq_len": 256},
    "olmo_hybrid": {"linear_num_key_heads": 4, "linear_num_value_heads": 4, "linear_key_head_dim": 16}
    | {"linear_value_head_dim": 32},
    "phi": {"num_key_value_heads": 4},
    "zamba2": {"layers_block_type": ["mamba", "hybrid"] * 2, "head_dim": ..., "chunk_size": 8}
    | {"num_key_value_heads": 4},
}
_LLAMA4_TOWER = {"hidden_size": 16, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
_LLAMA4_TOWER |= dict.fromkeys(("vision_output_dim", "projector_input_dim", "projector_output_dim"), 16)


def known_to_both():
    from vllm import ModelRegistry

    known = ModelRegistry.get_supported_archs()
    names = {name for name, kind in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.items() if kind in known}
    return sorted(names | PORTS.keys() | {*language_model.MULTIMODAL, "bamba"})


def tiny_settings(model_type):
    if model_type in PORTS:
        return PORTS[model_type]
    usual = CONFIG_MAPPING[model_type]()
    if "text_config" in usual.sub_configs:
        return {"model_type": model_type} | dict.fromkeys(SIZES, ...)
    stated = usual.to_dict().keys() | usual.attribute_map.keys()
    sizes = {key: size if key in stated else ... for key, size in SIZES.items()}
    return sizes | {"model_type": model_type, "std": 0.1} | SPECIAL.get(model_type, {})


def refusable_config(model_type):
    """A config to check before any weights are written. A multimodal model that is supported needs none."""
    return None if model_type in language_model.MULTIMODAL else tiny_config(**tiny_settings(model_type))


def write_family(folder, model_type, **changes):
    if model_type in MULTIMODAL:
        return write_multimodal_model(folder, model_type)
    if model_type in VISION:
        return write_vision_model(folder, model_type)
    if model_type == "gemma3n":
        return _write_gemma3n(folder)
    if model_type == "llama4":
        text = tiny_config(**tiny_settings("llama4_text")).to_dict()
        config = AutoConfig.for_model("llama4", text_config=text, vision_config=_LLAMA4_TOWER)
        return write_tiny_model(folder, AutoModelForImageTextToText, std=0.1, config=config)
    folder = write_tiny_model(folder, **tiny_settings(model_type) | changes)
    return _as_olmo_hybrid_publishes(folder) if model_type == "olmo_hybrid" else folder


def _as_olmo_hybrid_publishes(folder):
    """And as vLLM reads it. transformers saves other names for two norms, and cuts the convolution evenly."""
    tensors = AutoModelForCausalLM.from_pretrained(folder).state_dict()
    for name in [name for name in tensors if ".conv1d." in name]:
        parts = zip("qkv", tensors.pop(name).split([64, 64, 128]), strict=True)
        tensors |= {name.replace(".conv1d.", f".{kind}_conv1d."): part.clone() for kind, part in parts}
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    return folder


def _write_gemma3n(folder):
    """transformers builds its tower only with timm, so one tensor stands for it. `text/` has the rest."""
    text = write_family(folder / "text", "gemma3n_text")
    tensors = load_file(text / "model.safetensors")
    tensors = {name.replace("model.", "model.language_model.", 1): each for name, each in tensors.items()}
    save_file(tensors | {"model.vision_tower.weight": torch.ones(1)}, folder / "model.safetensors")
    AutoConfig.for_model("gemma3n", text_config=AutoConfig.from_pretrained(text).to_dict()).save_pretrained(
        folder
    )
    return folder


def load_oracle(folder):
    return oracle.load(text if (text := Path(folder, "text")).exists() else folder)
