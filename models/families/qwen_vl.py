"""The language models of Qwen's vision models, which differ from the text-only ones by their M-RoPE."""

from dataclasses import replace
from typing import TYPE_CHECKING

from models.families import llama, moe
from models.families.blueprint import Blueprint, Names, mrope, require

if TYPE_CHECKING:
    from transformers import PreTrainedConfig


def qwen2_5_vl(config: "PreTrainedConfig") -> Blueprint:
    return replace(llama.qwen2(config), mrope=mrope(config, (16, 24, 24), interleaved=False))


def qwen3_vl(config: "PreTrainedConfig") -> Blueprint:
    return replace(
        llama.unbiased(config),
        names=Names(qk_norms=llama.QK_NORMS),
        qkv_bias=config.attention_bias,
        attention_out_bias=config.attention_bias,
        mrope=mrope(config, (24, 20, 20), interleaved=True),
    )


def qwen3_vl_moe(config: "PreTrainedConfig") -> Blueprint:
    require(config, "norm_topk_prob", True, None)  # vLLM follows it, and transformers does not
    return replace(qwen3_vl(config), experts=moe.qwen_experts(config, normalised=True))
