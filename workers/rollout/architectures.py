"""What vLLM 0.26 must be told, so that it computes a family as transformers does."""

from typing import Any

import torch
from torch import nn
from transformers import AutoConfig, PreTrainedConfig
from vllm import ModelRegistry

from models.errors import UserError
from models.families import blueprint_of
from models.families.blueprint import Blueprint
from models.files.export import global_heads
from models.files.source import without_quantization
from models.sizes import sizes_of
from models.vision import Vision
from workers.rollout import unported
from workers.vllm_internals import _CONFIG_REGISTRY, UnquantizedLinearMethod, registry

_GEMMA4 = ("gemma4_text", "gemma4_unified_text")
_LATENT_EPS = 1e-6  # transformers' norms of the latents ignore `rms_norm_eps`
# By model_type: vLLM's text-only class for a language model that is published only within a larger one.
_TEXT_CLASSES = {
    "gemma4_unified_text": "Gemma4ForCausalLM",
    "qwen2_5_vl_text": "Qwen2ForCausalLM",
    "qwen3_vl_text": "Qwen3ForCausalLM",
    "qwen3_vl_moe_text": "Qwen3MoeForCausalLM",
}


def engine_config(config: PreTrainedConfig, vision: Vision | None = None) -> PreTrainedConfig:
    """The trainer's config, with vLLM's spelling of what transformers implies."""
    config, family = without_quantization(config), blueprint_of(config)
    if config.model_type in _TEXT_CLASSES:
        config.architectures = [_TEXT_CLASSES[config.model_type]]
    if config.model_type == "qwen3_vl_moe_text":
        config.update({"norm_topk_prob": True})
    if config.model_type in unported.SPELLINGS:
        config.update(unported.SPELLINGS[config.model_type](config))
    if family and family.latent:
        config.update({"topk_method": "noaux_tc", "scoring_func": "sigmoid"})
    if family and family.experts and (family.sparse or config.model_type == "glm4_moe_lite"):
        config.update({"first_k_dense_replace": config.num_hidden_layers - len(family.experts.layers)})
    if family and (sparse := family.sparse):
        pattern = "".join("F" if layer in sparse.layers else "S" for layer in range(config.num_hidden_layers))
        config.update({"index_topk_pattern": pattern, "indexer_rope_interleave": sparse.rotates_pairs})
    if family and config.model_type in _GEMMA4:
        config.head_dim, config.num_key_value_heads = _sliding_heads(config)
        config.per_layer_config = {}  # with which vLLM could read neither; see `engine_overrides`
        config.use_bidirectional_attention = None  # which is for images
        config.update({"num_experts_per_tok": family.experts.chosen} if family.experts else {})  # for routes
    if family and config.model_type == "minimax_m2":
        rotated = int(config.head_dim * family.rotary_share)
        config.update({"rotary_dim": rotated, "scoring_func": "sigmoid", "use_routing_bias": True})
    if family and family.query_growth:
        rate, length = family.query_growth
        config.update({"llama_4_scaling": {"beta": rate, "original_max_position_embeddings": length}})
        config.rope_parameters["apply_yarn_scaling"] = not config.rope_parameters.get("mscale")
    if family and config.model_type == "kimi_linear":
        vars(config).update(_as_kimi_publishes(family))  # transformers would rename some of these
    if family and (mrope := family.mrope):
        stated = {"mrope_section": list(mrope.section), "mrope_interleaved": mrope.interleaved}
        plain = {key: value for key, value in config.rope_parameters.items() if key not in stated}
        # For text these change nothing, and vLLM would ask for images' positions.
        config.rope_parameters = plain | stated if vision else plain
    if vision:
        config.architectures = [f"Images{name}" for name in config.architectures or ()]
        config.update(
            {"deepstack_layers": vision.deepstack_layers, "image_token_index": vision.processor.token_id}
        )
        config.update({"is_mm_prefix_lm": vision.processor.family.bidirectional})
    return config


def engine_overrides(config: PreTrainedConfig) -> dict[str, Any]:
    """Keys that vLLM must set itself, since transformers would drop them from the config that it reads."""
    return global_heads(config.to_dict()) if config.model_type in _GEMMA4 else {}


def _sliding_heads(config: PreTrainedConfig) -> tuple[int, int]:
    kinds = config.layer_types
    sizes = sizes_of(config, kinds.index("sliding_attention") if "sliding_attention" in kinds else 0)
    return sizes.head_dim, sizes.kv_heads


def unread_weights(config: PreTrainedConfig, dtype: torch.dtype) -> dict[str, torch.Tensor]:
    """Zeros for the weights that vLLM has, and never uses, in layers that take another's keys and values."""
    family = blueprint_of(config)
    zeros: dict[str, torch.Tensor] = {}
    for layer, source in enumerate(family.kv_sources if family else ()):
        if family and source != layer:
            sizes, name = sizes_of(config, layer), f"{family.names.layers}.{layer}.self_attn"
            shape = sizes.kv_heads * sizes.head_dim, config.hidden_size
            shapes: dict[str, tuple[int, ...]] = {"k_norm.weight": (sizes.head_dim,)}
            for own in ("k_proj", "v_proj")[: family.projections(source) - 1]:
                shapes |= {f"{own}.weight": shape} | ({f"{own}.bias": shape[:1]} if family.qkv_bias else {})
            zeros |= {f"{name}.{key}": torch.zeros((), dtype=dtype).expand(x) for key, x in shapes.items()}
    return zeros


def head_config(config: PreTrainedConfig) -> PreTrainedConfig:
    """That from which vLLM builds a model's prediction head. Qwen3.5's it knows only in the whole model."""
    config = engine_config(config)
    if config.model_type not in ("qwen3_5_text", "qwen3_5_moe_text"):
        return config
    whole = config.model_type.removesuffix("_text")
    return AutoConfig.for_model(whole, text_config=config.to_dict(), architectures=config.architectures)


def _as_kimi_publishes(family: Blueprint) -> dict[str, Any]:
    sizes, experts, numbered = family.recurrence, family.experts, list(enumerate(family.layer_types, 1))
    assert sizes and experts
    linear = {
        "num_heads": sizes.key_heads,
        "head_dim": sizes.key_dim,
        "short_conv_kernel_size": sizes.kernel,
        "kda_layers": [number for number, kind in numbered if kind == "linear_attention"],
        "full_attn_layers": [number for number, kind in numbered if kind != "linear_attention"],
    }
    return {
        "linear_attn_config": linear,
        "mla_use_nope": True,
        "first_k_dense_replace": len(numbered) - len(experts.layers),
        "num_experts_per_tok": experts.chosen,  # for recording routes
    }


def register_model_class(config: PreTrainedConfig, vision: Vision | None = None) -> None:
    """vLLM would inspect it in a new process, which imports all of vLLM again."""
    if config.model_type in ("qwen3_5_text", "qwen3_5_moe_text"):
        _register_qwen3_5_for_text()
    if config.model_type in unported.WITH_TRANSFORMERS_CONFIG:
        _CONFIG_REGISTRY.pop(config.model_type, None)
    names = ModelRegistry.models.keys() & (engine_config(config).architectures or ())
    if config.architectures and not names:
        raise UserError(
            f"model.path: vLLM has none of the architectures in its config.json, {config.architectures}, "
            "so it cannot sample; use another model"
        )
    registry._run_in_subprocess = lambda inspect: inspect()  # for a draft head's classes
    for name in names:
        kind: Any = ModelRegistry.models[name].load_model_cls()
        if hasattr(kind, "_decorate_for_torch_compile"):
            # The transformers back end would patch transformers' own class, which no trainer could build.
            kind._decorate_for_torch_compile = lambda *_, **__: None
        ModelRegistry.register_model(name, kind)
        if vision:
            _register_with_images(name, kind, vision)


def mend_layers(model: nn.Module) -> None:
    """Before anything is compiled."""
    for name, module in model.named_modules():
        if getattr(module, "mrope_section", None) and module.scaling_factor:
            _mend_yarn(module)
        if name.endswith((".q_a_layernorm", ".kv_a_layernorm")):
            module.variance_epsilon = _LATENT_EPS
        if type(module).__name__ == "KimiGatedDeltaNetAttention":
            module.o_norm.eps = module.layer_norm_epsilon
        if type(module).__name__ == "KimiMoE":  # in the model's dtype, it would choose other experts
            module.gate.e_score_correction_bias.data = module.gate.e_score_correction_bias.data.float()
        unported.mend(module)
        if getattr(module, "_use_min_latency_gemm", False):  # DeepSeek's would take FP8 weights for bfloat16
            module._use_min_latency_gemm = isinstance(module.quant_method, UnquantizedLinearMethod)


def _mend_yarn(rotary: Any) -> None:
    """M-RoPE makes room for four times the positions, and YaRN then takes that for the original context."""
    rotary.max_position_embeddings = rotary.cache_max_position_num // 4
    rotary.cos_sin_cache = rotary._compute_cos_sin_cache().to(rotary.cos_sin_cache)


def _register_with_images(name: str, kind: Any, vision: Vision) -> None:
    from workers.rollout.image_model import with_images
    from workers.vllm_internals import config as configs

    if vision.deepstack_layers:
        from workers.vllm_internals import Qwen3LLMForCausalLM, Qwen3MoeLLMForCausalLM

        kind = {"Qwen3ForCausalLM": Qwen3LLMForCausalLM, "Qwen3MoeForCausalLM": Qwen3MoeLLMForCausalLM}[name]
    ModelRegistry.register_model(f"Images{name}", with_images(kind))
    if name in configs.MODELS_CONFIG_MAP:
        configs.MODELS_CONFIG_MAP[f"Images{name}"] = configs.MODELS_CONFIG_MAP[name]


def _register_qwen3_5_for_text() -> None:
    """vLLM offers its language model only inside the multimodal one, which describes the recurrent state."""
    from workers.vllm_internals import config as configs
    from workers.vllm_internals import qwen3_5

    whole = qwen3_5.Qwen3_5ForConditionalGeneration
    state = {name: method for name, method in vars(whole).items() if name.startswith("get_mamba_state")}
    for kind in qwen3_5.Qwen3_5ForCausalLM, qwen3_5.Qwen3_5MoeForCausalLM:
        ModelRegistry.register_model(kind.__name__, type(kind.__name__, (kind,), state | {"is_hybrid": True}))
        configs.MODELS_CONFIG_MAP[kind.__name__] = configs.MODELS_CONFIG_MAP[whole.__name__]
