"""GPT-NeoX and Pythia: QKV interleaved by head, partial rotary positions, and a parallel residual."""

from typing import TYPE_CHECKING

from models.families.blueprint import ACTIVATIONS, Blueprint, Names, require, rotary_share

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

_NAMES = Names(
    embedding="gpt_neox.embed_in",
    layers="gpt_neox.layers",
    final_norm="gpt_neox.final_layer_norm",
    head="embed_out",
    qkv=("attention.query_key_value",),
    attention_out="attention.dense",
    mlp_in=("mlp.dense_h_to_4h",),
    mlp_out="mlp.dense_4h_to_h",
)


def gpt_neox(config: "PreTrainedConfig") -> Blueprint:
    return Blueprint(
        config.layer_norm_eps,
        _NAMES,
        norm="layer",
        activation=require(config, "hidden_act", *ACTIVATIONS),
        qkv_bias=config.attention_bias,
        attention_out_bias=config.attention_bias,
        mlp_bias=True,
        qkv_by_head=True,
        rotary_share=rotary_share(config, partial=True),
        parallel_residual=config.use_parallel_residual,
    )
