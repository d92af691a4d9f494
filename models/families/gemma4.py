"""Gemma 4: dense, with experts, or small with per-layer embeddings and shared keys and values."""

from dataclasses import replace
from typing import TYPE_CHECKING

from models.errors import UserError
from models.families.blueprint import Blueprint, Experts, Names, require
from models.families.llama import QK_NORMS

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

_NAMES = Names(
    qk_norms=QK_NORMS,
    attention_out_norm="post_attention_layernorm",
    mlp_norm="pre_feedforward_layernorm",
    mlp_out_norm="post_feedforward_layernorm",
    layer_scale="layer_scalar",
)
_NORMS_BESIDE = (
    *("pre_feedforward_layernorm", "post_feedforward_layernorm_1"),
    *("pre_feedforward_layernorm_2", "post_feedforward_layernorm_2"),
)


def gemma4(config: "PreTrainedConfig") -> Blueprint:
    require(config, "use_bidirectional_attention", "vision", None)
    require(config, "attn_logit_softcapping", None)  # vLLM would follow it, and transformers would not
    _require_rope(config)
    _require_two_kinds_of_layers(config)
    if input_width := getattr(config, "hidden_size_per_layer_input", 0):
        require(config, "vocab_size_per_layer_input", config.vocab_size)
    sources = _kv_sources(config)
    borrowing = tuple(layer for layer, source in enumerate(sources) if source != layer)
    blueprint = Blueprint(
        config.rms_norm_eps,
        _NAMES,
        activation=require(config, "hidden_activation", "gelu_pytorch_tanh"),
        qkv_bias=config.attention_bias,
        attention_out_bias=config.attention_bias,
        layer_types=tuple(config.layer_types),
        window=config.sliding_window,
        attention_scale=1.0,
        value_norm=True,
        values_from_keys=config.attention_k_eq_v,
        kv_sources=sources,
        wide_layers=borrowing if config.use_double_wide_mlp else (),
        layer_input_width=input_width,
        embedding_scale=config.hidden_size**0.5,
        logits_cap=config.final_logit_softcapping,
    )
    if not getattr(config, "enable_moe_block", False):
        return blueprint
    require(config, "use_double_wide_mlp", False)
    experts = Experts(
        *(config.num_experts, config.top_k_experts, config.moe_intermediate_size),
        layers=tuple(range(config.num_hidden_layers)),
        normalised=True,
        block="",
        router="router.proj",
        router_gain="router.scale",
        scales="router.per_expert_scale",
        shared_width=config.intermediate_size,
        beside_mlp=_NORMS_BESIDE,
        fused_in_files=True,
    )
    return replace(blueprint, names=replace(_NAMES, mlp_norm=None), experts=experts)


def _kv_sources(config: "PreTrainedConfig") -> tuple[int, ...]:
    """The last layers take the keys and values of the last layer of their type that has its own."""
    kinds, first = config.layer_types, config.num_hidden_layers - config.num_kv_shared_layers
    last = {kind: layer for layer, kind in enumerate(kinds) if layer < first}
    if missing := set(kinds) - last.keys():
        raise UserError(
            f"num_kv_shared_layers leaves no layer of the type {min(missing)} with keys of its own"
        )
    return tuple(layer if layer < first else last[kind] for layer, kind in enumerate(kinds))


def _require_rope(config: "PreTrainedConfig") -> None:
    """Proportional RoPE gives a part of its frequencies the value 0, so to us it rotates whole heads."""
    for kind in set(config.layer_types):
        rope = config.rope_parameters[kind]
        if rope["rope_type"] not in ("default", "proportional"):
            raise UserError(
                f"rope_type {rope['rope_type']!r} is not supported; it can be default, proportional"
            )
        one_sided = "factor" if rope["rope_type"] == "proportional" else "partial_rotary_factor"
        if rope.get(one_sided, 1) != 1:
            raise UserError(
                f"{one_sided} in {rope['rope_type']} RoPE would make vLLM and transformers differ"
            )


def _require_two_kinds_of_layers(config: "PreTrainedConfig") -> None:
    """In vLLM the heads depend only on a layer's type, and their number only under `attention_k_eq_v`."""
    varying = config.per_layer_attributes or set()
    allowed = {"head_dim", "num_key_value_heads"} if config.attention_k_eq_v else {"head_dim"}
    if others := varying - allowed:
        raise UserError(f"per_layer_config may not change {min(others)}")
    layers = zip(config.layer_types, config.per_layer_config, strict=True)
    if len({(kind, x.head_dim, x.num_key_value_heads) for kind, x in layers}) > len(set(config.layer_types)):
        raise UserError("per_layer_config must give all layers of a type the same heads")
