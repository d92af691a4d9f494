"""Tiny models and tokenizers, and where the public data lies."""

import json
import re
from copy import deepcopy
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    PreTrainedTokenizerFast,
)

SHARED = Path(__file__).resolve().parents[2] / "shared"
needs_shared = pytest.mark.skipif(not SHARED.is_dir(), reason="the public data in ../shared is absent")

VOCAB = 61  # divides by no tensor-parallel size
BOS, EOS = 1, 2
TEMPLATE = (
    "{% for m in messages %}<{{ m['role'] }}> {{ m['content'] }} </s> {% endfor %}"
    "{% if add_generation_prompt %}<assistant> {% endif %}"
)


def tiny_tokenizer(words=None):
    """One token a word: six special ones, then `w6` to `w60`. Padding is EOS, as in SmolLM2."""
    special = ["<unk>", "<s>", "</s>", "<system>", "<user>", "<assistant>"]
    names = special + (words or [f"w{index}" for index in range(len(special), VOCAB)])
    core = Tokenizer(models.WordLevel({name: index for index, name in enumerate(names)}, unk_token="<unk>"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(
        tokenizer_object=core,
        unk_token="<unk>",
        bos_token="<s>",
        eos_token="</s>",
        pad_token="</s>",
        chat_template=TEMPLATE,
    )


def _only(model_type, **settings):
    """Without the Llama keys that this family spells otherwise or derives."""
    return {"model_type": model_type, "head_dim": ..., "num_key_value_heads": ..., **settings}


# What `write_tiny_model` needs for each family, with the family's own options switched on.
_YARN = {"rope_type": "yarn", "rope_theta": 100.0, "factor": 4.0, "original_max_position_embeddings": 64}
_MULTIPLIERS = {"embedding_multiplier": 3.0, "attention_multiplier": 0.3, "residual_multiplier": 0.5}
_UNPADDED = {"pad_token_id": None}  # transformers gives that token's embedding no gradient
_MSCALE = _YARN | {"mscale": 1.0, "mscale_all_dim": 1.0}
_GROWING = _MSCALE | {"llama_4_scaling_beta": 0.3, "original_max_position_embeddings": 8, "factor": 32.0}
_OLMO = {"head_dim": ..., "hidden_size": 128, **_UNPADDED}
_OLMO_YARN = _YARN | {"attention_factor": 1.138629436111989}
_SLIDING = {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}
_GEMMA = {"query_pre_attn_scalar": 24, "rope_scaling": {"rope_type": "linear", "factor": 8.0}}
_GEMMA |= _SLIDING | _UNPADDED
_DELTA = {"layer_types": ["linear_attention", "full_attention"], "linear_key_head_dim": 8}
_DELTA |= {"linear_num_key_heads": 4, "linear_num_value_heads": 8, "linear_value_head_dim": 12}
_QWEN_MOE = {"num_experts": 7, "num_experts_per_tok": 3, "moe_intermediate_size": 22}
_GROUPS = {"n_routed_experts": 12, "n_group": 3, "topk_group": 2, "num_experts_per_tok": 3}
_GROUPS |= {"moe_intermediate_size": 24, "first_k_dense_replace": 1, "routed_scaling_factor": 2.5}
_LATENT = {"head_dim": ..., "num_key_value_heads": 4, "q_lora_rank": 20, "kv_lora_rank": 17}
_LATENT |= {"qk_rope_head_dim": 8, "qk_nope_head_dim": 24, "v_head_dim": 12}
_MAMBA = {"n_groups": 4, "mamba_num_heads": 8, "mamba_head_dim": 12, "ssm_state_size": 8, "chunk_size": 16}
_MAMBA |= {"num_hidden_layers": ..., "use_bias": True}
_KDA = {"num_heads": 4, "head_dim": 10, "short_conv_kernel_size": 3}
_KDA |= {"kda_layers": [1], "full_attn_layers": [2]}
_KIMI = {"linear_attn_config": _KDA, "num_experts": 6, "num_experts_per_token": 2}
_KIMI |= {"moe_intermediate_size": 24, "rms_norm_eps": 0.01}
# With few heads, an indexer's scores would tie at 0.
_SPARSE = {"index_topk": 5, "index_n_heads": 32, "index_head_dim": 12, **_LATENT, **_GROUPS}
_GEMMA4 = {"head_dim": 8, "global_head_dim": 16, "final_logit_softcapping": 3.0, **_SLIDING, **_UNPADDED}
_KEYS_AS_VALUES = {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
_SHARED_KEYS = {"num_hidden_layers": 4, "layer_types": _SLIDING["layer_types"] * 2, "num_kv_shared_layers": 2}
_LAYER_INPUTS = {"hidden_size_per_layer_input": 6, "vocab_size_per_layer_input": VOCAB}
_GEMMA4_MOE = {"enable_moe_block": True, "num_experts": 7, "top_k_experts": 3, "moe_intermediate_size": 22}
# As Gemma 4 is published, beside the dense shape in `FAMILIES`.
GEMMA4_SHAPES = {
    "gemma4-small": {"model_type": "gemma4_text", "num_key_value_heads": 1, "use_double_wide_mlp": True}
    | _GEMMA4
    | _SHARED_KEYS
    | _LAYER_INPUTS,
    "gemma4-moe": {"model_type": "gemma4_text", "hidden_size_per_layer_input": 0}
    | _GEMMA4
    | _KEYS_AS_VALUES
    | _GEMMA4_MOE,
}
FAMILIES = {
    "qwen2": {"model_type": "qwen2", "head_dim": ..., "hidden_size": 128, "tie_word_embeddings": True},
    "qwen3-yarn": {"model_type": "qwen3", "rope_parameters": _YARN},
    "mistral": {"model_type": "mistral", "sliding_window": 5},
    "granite": {
        "model_type": "granite",
        "head_dim": ...,
        "hidden_size": 128,
        "logits_scaling": 2.0,
        **_MULTIPLIERS,
    },
    "nemotron": {"model_type": "nemotron", "attention_bias": True, "std": 0.1},
    "gpt2": _only("gpt2", hidden_size=128, intermediate_size=..., n_inner=80),
    "gpt_neox": _only("gpt_neox", hidden_size=128),
    "ministral3": {"model_type": "ministral3", "rope_parameters": _GROWING, **_UNPADDED},
    "smollm3": {"model_type": "smollm3", "no_rope_layers": [0, 1], **_UNPADDED},
    "olmo2": {"model_type": "olmo2", **_OLMO},
    "olmo3": {"model_type": "olmo3", "rope_scaling": _OLMO_YARN, **_OLMO, **_SLIDING},
    "gemma3_text": {"model_type": "gemma3_text", **_GEMMA},
    "gemma4_unified_text": {"model_type": "gemma4_unified_text", **_GEMMA4, **_KEYS_AS_VALUES},
    "qwen3_5_text": {"model_type": "qwen3_5_text", **_DELTA},
}
MOE = {
    "mixtral": {"model_type": "mixtral", "num_local_experts": 4, "num_experts_per_tok": 2},
    "qwen3_moe": {"model_type": "qwen3_moe", "norm_topk_prob": True, **_QWEN_MOE},
    "qwen2_moe": {"model_type": "qwen2_moe", "head_dim": ..., "hidden_size": 128, "mlp_only_layers": [1]}
    | {"shared_expert_intermediate_size": 36, **_QWEN_MOE},
    "qwen3_5_moe_text": {"model_type": "qwen3_5_moe_text", "shared_expert_intermediate_size": 36}
    | {"intermediate_size": ..., **_DELTA, **_QWEN_MOE},
    "glm4_moe": {"model_type": "glm4_moe", "attention_bias": True, "use_qk_norm": True, **_GROUPS},
    "deepseek_v3": {"model_type": "deepseek_v3", "rope_parameters": _MSCALE, **_LATENT, **_GROUPS},
    "glm4_moe_lite": {"model_type": "glm4_moe_lite", **_LATENT, **_GROUPS, "first_k_dense_replace": ...}
    | {"v_head_dim": 32},
    "deepseek_v32": {"model_type": "deepseek_v32", "rope_parameters": _MSCALE, **_SPARSE},
    "glm_moe_dsa": {
        "model_type": "glm_moe_dsa",
        "num_hidden_layers": 3,
        "index_topk_pattern": "FFS",
        **_SPARSE,
    },
    "gemma4_text": GEMMA4_SHAPES["gemma4-moe"] | _SHARED_KEYS | _LAYER_INPUTS,
    "minimax_m2": {"model_type": "minimax_m2", "num_local_experts": 6, "num_experts_per_tok": 2}
    | {"intermediate_size": 24, "partial_rotary_factor": 0.5},
    "qwen3_next": {"model_type": "qwen3_next", "shared_expert_intermediate_size": 36, **_DELTA, **_QWEN_MOE},
    "kimi_linear": {"model_type": "kimi_linear", **_LATENT, "q_lora_rank": None, **_UNPADDED, **_KIMI},
    "nemotron_h": {"model_type": "nemotron_h", "hybrid_override_pattern": "ME*-", **_MAMBA, **_GROUPS}
    | {"first_k_dense_replace": ..., "moe_shared_expert_intermediate_size": 36, "moe_latent_size": 20},
}
# Families without a port.
UNPORTED = {
    "opt": _only("opt", hidden_size=128, intermediate_size=..., ffn_dim=80, word_embed_proj_dim=128),
    "phi3": {"model_type": "phi3", "head_dim": ..., "hidden_size": 128, "pad_token_id": 0},
}


def tiny_config(std=None, **changes):
    """A change to `...` leaves that key out."""
    settings = {
        "model_type": "llama",
        "vocab_size": VOCAB,
        "hidden_size": 48,
        "head_dim": 32,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "intermediate_size": 80,
        "num_hidden_layers": 2,
        "max_position_embeddings": 256,
        "bos_token_id": BOS,
        "eos_token_id": EOS,
    }
    stated = {key: deepcopy(value) for key, value in (settings | changes).items() if value is not ...}
    return AutoConfig.for_model(**stated)


def write_tiny_model(folder, kind=AutoModelForCausalLM, seed=0, std=0.15, config=None, **changes):
    """Weights are large enough, and norms uneven enough, for mistakes in RoPE or QKV to show."""
    model = kind.from_config(config or tiny_config(**changes))
    generator = torch.Generator().manual_seed(seed)
    for name, parameter in model.named_parameters():
        gain = ("norm" in name.lower() or ".ln_" in name) and "weight" in name and parameter.ndim == 1
        gain |= name.endswith(("router.scale", "router.per_expert_scale"))
        parameter.data.normal_(float(gain and bool(parameter.any())), std, generator=generator)
    for name, buffer in model.named_buffers():
        if name.endswith(("e_score_correction_bias", "expert_bias")):
            buffer.normal_(0, std, generator=generator)
        elif name.endswith("layer_scalar"):
            buffer.normal_(1, std, generator=generator)
        if name.endswith("tid2eid"):  # each token's experts
            buffer.random_(model.config.n_routed_experts, generator=generator)
    model.save_pretrained(folder)
    if model.config.model_type == "kimi_linear":
        file = Path(folder, "model.safetensors")
        save_file(as_kimi_publishes(load_file(file)), file, metadata={"format": "pt"})
    tiny_tokenizer().save_pretrained(folder)
    return Path(folder)


def as_kimi_publishes(tensors):
    """transformers saves a dense block under the name of the experts' block, where vLLM cannot find it."""
    return {re.sub(r"block_sparse_moe.(gate|up|down)_", r"mlp.\1_", name): x for name, x in tensors.items()}


_VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
_VISION |= {"image_size": 8, "patch_size": 4}
_QWEN_VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 48}
_QWEN_VISION |= {"patch_size": 2, "num_position_embeddings": 16}
_GEMMA4_VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "head_dim": 8}
_GEMMA4_VISION |= {"num_attention_heads": 2, "num_key_value_heads": 2, "position_embedding_size": 8}
_UNIFIED_VISION = {"patch_size": 2, "mm_embed_dim": 16, "mm_posemb_size": 8, "output_proj_dims": 16}
# Gemma 4's whole model needs a padding token, so it gets one that no test uses.
_PADDED = {"pad_token_id": VOCAB, "vocab_size": VOCAB + 1, "vocab_size_per_layer_input": VOCAB + 1}
# The language model of each, and the rest of its config.
MULTIMODAL = {
    "gemma3": ("gemma3_text", {"vision_config": _VISION, "mm_tokens_per_image": 4}),
    "mistral3": ("mistral", {"vision_config": _VISION | {"head_dim": 8}, "tie_word_embeddings": False}),
    "gemma4": ("gemma4_text", {"vision_config": _GEMMA4_VISION, "text_config": _PADDED}),
    "gemma4_unified": ("gemma4_unified_text", {"vision_config": _UNIFIED_VISION, "text_config": _PADDED}),
    "qwen3_5": ("qwen3_5_text", {"vision_config": _QWEN_VISION, "tie_word_embeddings": True}),
    "qwen3_5_moe": ("qwen3_5_moe_text", {"vision_config": _QWEN_VISION}),
}


def write_multimodal_model(folder, model_type):
    text, rest = deepcopy(MULTIMODAL[model_type])
    own = (FAMILIES | MOE)[text] | rest.pop("text_config", {})
    config = AutoConfig.for_model(model_type, text_config=tiny_config(**own).to_dict(), **rest)
    return write_tiny_model(folder, AutoModelForImageTextToText, config=config)


def write_jsonl(path, rows):
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return Path(path)


def read_jsonl(path):
    with Path(path).open() as lines:
        return [json.loads(line) for line in lines]
