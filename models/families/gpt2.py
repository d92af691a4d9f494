"""GPT-2: learned positions, and fused `Conv1D` weights."""

from typing import TYPE_CHECKING

from models.families.blueprint import ACTIVATIONS, Blueprint, Names, require

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

_NAMES = Names(
    embedding="transformer.wte",
    positions="transformer.wpe",
    layers="transformer.h",
    final_norm="transformer.ln_f",
    attention_norm="ln_1",
    qkv=("attn.c_attn",),
    attention_out="attn.c_proj",
    mlp_norm="ln_2",
    mlp_in=("mlp.c_fc",),
    mlp_out="mlp.c_proj",
)


def gpt2(config: "PreTrainedConfig") -> Blueprint:
    # vLLM 0.26 has none of these variants.
    require(config, "scale_attn_weights", True)
    for key in "scale_attn_by_inverse_layer_idx", "reorder_and_upcast_attn", "add_cross_attention":
        require(config, key, False)
    return Blueprint(
        config.layer_norm_epsilon,
        _NAMES,
        norm="layer",
        activation=require(config, "activation_function", *ACTIVATIONS),
        qkv_bias=True,
        attention_out_bias=True,
        mlp_bias=True,
        transposed=True,
        rotary_share=0,
    )
