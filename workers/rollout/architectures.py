"""What vLLM 0.26 must be told, so that it computes a family as transformers does."""

from typing import Any

from transformers import AutoModelForCausalLM, PreTrainedConfig
from vllm import ModelRegistry

from models.automatic.meta_model import outline, stored_names
from models.errors import UserError
from models.families import blueprint_of, is_ported
from models.files.source import without_quantization


def engine_config(config: PreTrainedConfig) -> PreTrainedConfig:
    """The trainer's config, with vLLM's spelling of what transformers implies."""
    config, family = without_quantization(config), blueprint_of(config)
    if config.model_type == "hunyuan_v1_dense":
        config.update({"use_qk_norm": True})
    if config.model_type == "phi":
        config.update({"n_inner": config.intermediate_size})
    if family and family.latent:
        config.update({"topk_method": "noaux_tc", "scoring_func": "sigmoid"})
    if family and family.query_growth:
        rate, length = family.query_growth
        config.update({"llama_4_scaling": {"beta": rate, "original_max_position_embeddings": length}})
        config.rope_parameters["apply_yarn_scaling"] = not config.rope_parameters.get("mscale")
    if family and family.delta_net:  # for text these change nothing, and vLLM would ask for images' positions
        for key in "mrope_section", "mrope_interleaved":
            config.rope_parameters.pop(key, None)
    return config


def engine_names(config: PreTrainedConfig) -> dict[str, str]:
    """vLLM's name for each tensor, where that may differ from the trainer's."""
    return {} if is_ported(config) else stored_names(outline(AutoModelForCausalLM, config))


def register_model_class(config: PreTrainedConfig) -> None:
    """vLLM would inspect it in a new process, which imports all of vLLM again."""
    if config.model_type in ("qwen3_5_text", "qwen3_5_moe_text"):
        _register_qwen3_5_for_text()
    names = ModelRegistry.models.keys() & (config.architectures or ())
    if config.architectures and not names:
        raise UserError(
            f"model.path: vLLM has none of the architectures in its config.json, {config.architectures}, "
            "so it cannot sample; use another model"
        )
    for name in names:
        kind: Any = ModelRegistry.models[name].load_model_cls()
        if hasattr(kind, "_decorate_for_torch_compile"):
            # The transformers back end would patch transformers' own class, which no trainer could build.
            kind._decorate_for_torch_compile = lambda *_, **__: None
        ModelRegistry.register_model(name, kind)


def _register_qwen3_5_for_text() -> None:
    """vLLM offers its language model only inside the multimodal one, which describes the recurrent state."""
    from vllm.model_executor.models import config, qwen3_5

    whole = qwen3_5.Qwen3_5ForConditionalGeneration
    state = {name: method for name, method in vars(whole).items() if name.startswith("get_mamba_state")}
    for kind in qwen3_5.Qwen3_5ForCausalLM, qwen3_5.Qwen3_5MoeForCausalLM:
        ModelRegistry.register_model(kind.__name__, type(kind.__name__, (kind,), state | {"is_hybrid": True}))
        config.MODELS_CONFIG_MAP[kind.__name__] = config.MODELS_CONFIG_MAP[whole.__name__]
