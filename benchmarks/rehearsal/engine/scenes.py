"""What is rehearsed: each ported family at a published model's widths, and each feature of the engine."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from math import prod
from pathlib import Path
from typing import Any

from transformers import AutoConfig, PreTrainedConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from models.families import experts_of
from models.files.adapters import Lora, SoftPrompt
from models.vision import Vision
from models.vision.families import VISION_FAMILIES
from models.vision.processor import ImageProcessor
from workers.rollout.speculation import WITH_PREDICTION_HEAD
from workers.settings import AdamSettings, RolloutSettings
from workers.spec import Role, WorkerSpec

_LAYERS = 4
_HYBRID = {"layer_types": ["linear_attention"] * 3 + ["full_attention"]}
_SLIDING = {"layer_types": ["sliding_attention"] * 3 + ["full_attention"]}
_GROUPS = {"n_routed_experts": 16, "first_k_dense_replace": 3}
# Beyond transformers' defaults. Few layers and few experts change no choice of vLLM's, and save time.
_SIZES: dict[str, dict[str, Any]] = {
    "llama": {"num_key_value_heads": 8, "vocab_size": 128256},
    "nemotron": {"num_key_value_heads": 8},
    "gemma3_text": _SLIDING,
    "olmo3": _SLIDING,
    "qwen3_5_text": _HYBRID,
    "qwen3_5_moe_text": _HYBRID | {"num_experts": 16},
    "qwen3_next": {"num_experts": 16},
    "kimi_linear": _HYBRID | {"num_experts": 16},
    "nemotron_h": {"hybrid_override_pattern": "ME*-", "n_routed_experts": 16, "moe_latent_size": 1024}
    | {"moe_intermediate_size": 2688, "moe_shared_expert_intermediate_size": 5376},
    "qwen2_moe": {"num_experts": 16},
    "qwen3_moe": {"num_experts": 16, "head_dim": 128},
    "qwen2_5_vl_text": {"tie_word_embeddings": False},
    "qwen3_vl_text": {"tie_word_embeddings": True},
    "qwen3_vl_moe_text": {"num_experts": 16},
    "glm4_moe": _GROUPS | {"head_dim": 128},
    "deepseek_v3": _GROUPS | {"n_group": 2, "topk_group": 1},
    "deepseek_v32": _GROUPS | {"n_group": 2, "topk_group": 1},
    "glm4_moe_lite": _GROUPS | {"first_k_dense_replace": 1},
    "glm_moe_dsa": _GROUPS | {"index_topk_pattern": "FFFS"},
    "minimax_m2": {"num_local_experts": 16, "partial_rotary_factor": 0.5},
    "gemma4_text": {"layer_types": ["sliding_attention", "full_attention"] * 2, "num_kv_shared_layers": 2}
    | {"enable_moe_block": True, "num_experts": 16, "top_k_experts": 8, "moe_intermediate_size": 704},
    "gemma4_unified_text": _SLIDING | {"attention_k_eq_v": True, "num_global_key_value_heads": 1},
}
FEATURES = ("fp8", "ngram", "medusa", "eagle", "eagle3", "mtp")
FEATURES += ("lora", "soft_prompt", "routes", "tp", "images")
_DRAFTS = {"ngram", "medusa", "eagle", "eagle3", "mtp"}
# For each language model, the family that reads images with it.
_READERS = {f"{name}_text": name for name in VISION_FAMILIES} | {"llama": "idefics3"}


@dataclass(frozen=True)
class Scene:
    card: str
    family: str
    features: tuple[str, ...] = ()
    has_nvcc: bool = False
    cache_mib: int | None = None  # else the product plans it

    def __str__(self) -> str:
        return " ".join([self.card, self.family, *self.features, *["nvcc"] * self.has_nvcc])

    def spec(self, folder: Path) -> WorkerSpec:
        """A draft head's files go into `folder`."""
        config, features = config_of(self.family), set(self.features)
        adapter = Lora(8, 16, 0) if "lora" in features else None
        adapter = SoftPrompt((5, 6)) if "soft_prompt" in features else adapter
        (draft,) = features & _DRAFTS or {None}
        if draft == "mtp":
            config.update({"num_nextn_predict_layers": 1})
        rollout = RolloutSettings(
            fp8="fp8" in features,
            speculate=draft if draft in (None, "ngram", "mtp") else _write_head(draft, config, folder),
            replay_routes="routes" in features,
            tp=2 if "tp" in features else 1,
            engine={"kv_cache_memory_bytes": self.cache_mib * 2**20} if self.cache_mib else {},
        )
        vision = _trained_tower(config) if "images" in features else None
        actor = Role("model.path", ".", folder, config, "language", AdamSettings(), adapter, vision=vision)
        return WorkerSpec({"actor": actor}, rollout=rollout, context=1000, step_samples=32)


def config_of(family: str) -> PreTrainedConfig:
    architectures = [MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(family, family)]
    return AutoConfig.for_model(
        family, num_hidden_layers=_LAYERS, architectures=architectures, **_SIZES.get(family, {})
    )


def scenes_of(card: str, families: Sequence[str]) -> Iterator[Scene]:
    """Each family plainly, with each feature alone, and with many at once. A refusal is a result too."""
    many = "fp8", "eagle", "lora", "routes", "tp", "images"
    for family, wanted in product(families, [(), *zip(FEATURES), many]):
        is_apt = {"routes": bool(experts_of(config_of(family))), "images": family in _READERS}
        is_apt["mtp"] = family in WITH_PREDICTION_HEAD
        features = tuple(each for each in wanted if is_apt.get(each, True))
        if wanted and not features:
            continue
        # As the manual asks.
        has_nvcc = card == "b200" or (card == "a100" and "fp8" in features)
        yield Scene(card, family, features, has_nvcc=has_nvcc or hasattr(config_of(family), "index_topk"))


def _trained_tower(language: PreTrainedConfig) -> Vision:
    whole = AutoConfig.for_model(_READERS[language.model_type], text_config=language.to_dict())
    family = VISION_FAMILIES[whole.model_type]
    options = {**family.fixed, **family.adjustable}
    processor = ImageProcessor(whole.model_type, options, whole.image_token_id, family.tile_tokens(whole))
    return Vision(whole, processor, trained=True)


def _write_head(kind: str, policy: PreTrainedConfig, folder: Path) -> str:
    width, vocabulary = policy.hidden_size, policy.vocab_size
    config: dict[str, Any] = {"hidden_size": width, "vocab_size": vocabulary, "num_hidden_layers": 1}
    if kind == "medusa":
        config |= {"model_type": "medusa", "architectures": ["MedusaModel"], "num_heads": 3}
        shapes = {f"blocks.{head}.layers.0.weight": (width, width) for head in range(3)}
        shapes |= {f"lm_heads.{head}.weight": (vocabulary, width) for head in range(3)}
    else:
        config |= {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "intermediate_size": width}
        config |= {"num_attention_heads": 8, "num_key_value_heads": 8, "head_dim": 128}
        inputs = 2 * width if kind == "eagle3" else width
        layer = {f"self_attn.{each}_proj": (1024, inputs) for each in "qkv"}
        layer |= {f"mlp.{each}_proj": (width, width) for each in ("gate", "up", "down")}
        layer |= {"self_attn.o_proj": (width, 1024), "post_attention_layernorm": (width,)}
        shapes = {"fc.weight": (width, 2 * width)}
        if kind == "eagle3":
            config |= {"draft_vocab_size": 32000, "eagle_aux_hidden_state_layer_ids": [1, 2, 3]}
            layer |= {"input_layernorm": (width,), "hidden_norm": (width,)}
            shapes = {"fc.weight": (width, 3 * width), "norm.weight": (width,), "d2t": (32000,)}
            shapes["lm_head.weight"] = (32000, width)
        shapes |= {f"layers.0.{name}.weight": shape for name, shape in layer.items()}
    (folder / "config.json").write_text(json.dumps(config))
    write_zeros(shapes, folder / "model.safetensors")
    return str(folder)


def write_zeros(shapes: dict[str, tuple[int, ...]], file: Path) -> None:
    """Safetensors in a sparse file, which takes no room."""
    header, size = {}, 0
    for name, shape in shapes.items():
        header[name] = {
            "dtype": "BF16",
            "shape": shape,
            "data_offsets": [size, size := size + 2 * prod(shape)],
        }
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with file.open("wb") as opened:
        opened.write(len(text).to_bytes(8, "little") + text)
        opened.truncate(opened.tell() + size)
