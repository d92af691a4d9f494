"""The small files of an export, written so that transformers 4, transformers 5 and vLLM read them alike."""

import json
import shutil
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from models.files.untrained import PREDICTION_COUNTS

type Json = dict[str, Any]

_BASE = "_name_or_path"
_ROPE_KEYS = {"gpt_neox": {"rope_theta": "rotary_emb_base", "partial_rotary_factor": "rotary_pct"}}

_NEMOTRON_H_LETTERS = {"linear_attention": "M", "full_attention": "*", "moe": "E", "mlp": "-"}


def write_stop_ids(folder: Path, stop_ids: Sequence[int]) -> None:
    """Enter them in `generation_config.json`, the one place where transformers' `generate` looks."""
    file = folder / "generation_config.json"
    config = json.loads((folder / "config.json").read_bytes())
    usual = {
        name: config[name] for name in ("bos_token_id", "eos_token_id", "pad_token_id") if name in config
    }
    generation = json.loads(file.read_bytes()) if file.exists() else usual
    named = generation.get("eos_token_id")
    named = named if isinstance(named, list) else [] if named is None else [named]
    if missing := [token for token in stop_ids if token not in named]:
        generation.pop("_from_model_config", None)  # or transformers 4 may make it anew from config.json
        file.write_text(json.dumps(generation | {"eos_token_id": [*named, *missing]}, indent=2))


def name_base(folder: Path, base: str) -> None:
    """Say where the weights are that `rlhf export` must add to a checkpoint's."""
    _rewrite(folder / "config.json", lambda config: config | {_BASE: base})


def named_base(folder: Path) -> str | None:
    file = folder / "config.json"
    return json.loads(file.read_bytes()).get(_BASE) if file.exists() else None


def copy_sentencepiece_files(source: Path, folder: Path) -> None:
    """transformers 5 saves only `tokenizer.json`, but llama.cpp's converter, for one, reads these."""
    for file in source.glob("*.model"):
        shutil.copyfile(file, folder / file.name)


def drop_base(folder: Path) -> None:
    """Make the config that of an export with nothing from a base model, and so with no prediction layers."""

    def without(config: Json) -> Json:
        config.pop(_BASE, None)
        return config | dict.fromkeys(config.keys() & PREDICTION_COUNTS, 0)

    _rewrite(folder / "config.json", without)


def add_transformers_4_names(folder: Path) -> None:
    """transformers 4 ignores the keys that 5 renamed, and silently takes its defaults in their place."""
    _rewrite(folder / "config.json", _config_for_both)
    if (folder / "tokenizer.json").exists():
        _rewrite(folder / "tokenizer_config.json", _tokenizer_config_for_both)


def _rewrite(file: Path, change: Callable[[Json], Json]) -> None:
    file.write_text(json.dumps(change(json.loads(file.read_bytes())), indent=2, sort_keys=True) + "\n")


def _config_for_both(config: Json) -> Json:
    old: Json = {"torch_dtype": config["dtype"]} if "dtype" in config else {}
    if isinstance(config.get("text_config"), dict):
        old["text_config"] = _config_for_both(config["text_config"])
    if config.get("model_type") in ("qwen3_moe", "qwen3_vl_moe_text") and "num_local_experts" in config:
        old["num_experts"] = config["num_local_experts"]
    if config.get("model_type") in ("gemma4_text", "gemma4_unified_text"):  # which transformers 4 lacks
        return config | old | global_heads(config)
    if config.get("model_type") == "nemotron_h":
        return _as_nemotron_h_publishes(config) | old
    rope = dict(config.get("rope_parameters") or {})
    if "full_attention" in rope or "sliding_attention" in rope:  # one for each kind of layer, as in Gemma 3
        local = rope.get("sliding_attention") or {}
        old |= {"rope_local_base_freq": local["rope_theta"]} if "rope_theta" in local else {}
        rope = dict(rope.get("full_attention") or local)
    if "rope_theta" in rope:
        names = _ROPE_KEYS.get(config["model_type"], {})
        for name in rope.keys() & {"rope_theta", "partial_rotary_factor"}:
            old[name] = old[names.get(name, name)] = rope.pop(name)
        if rope.get("rope_type", "default") != "default" or "mrope_section" in rope:
            old["rope_scaling"] = rope
    return config | old


def _as_nemotron_h_publishes(config: Json) -> Json:
    """With a letter for each layer. The names that transformers 5.17 saves differ between its releases."""
    for prefix in "", "mtp_":
        if kinds := config.pop(f"{prefix}layers_block_type", None):
            config[f"{prefix}hybrid_override_pattern"] = "".join(_NEMOTRON_H_LETTERS[x] for x in kinds)
    config.pop("time_step_limit", None)  # always the default, whose infinity is no JSON
    return config | {"num_hidden_layers": len(config["hybrid_override_pattern"])}


def global_heads(config: Json) -> Json:
    """Gemma 4's published keys for full attention, which vLLM reads and transformers 5.17 does not save."""
    by_layer = {int(layer): own for layer, own in (config.get("per_layer_config") or {}).items()}
    full = config | by_layer.get(config["layer_types"].index("full_attention"), {})
    return {"global_head_dim": full["head_dim"], "num_global_key_value_heads": full["num_key_value_heads"]}


def _tokenizer_config_for_both(config: Json) -> Json:
    # Under this class both take tokenizer.json as it is. Under a model's own class, transformers 4 would
    # rebuild parts of it from settings that 5 no longer saves, and it does not know 5's generic class.
    config = config | {"tokenizer_class": "PreTrainedTokenizerFast"}
    config.pop("auto_map", None)  # it names the model's own code, which no export has
    config.setdefault("model_input_names", ["input_ids", "attention_mask"])
    if isinstance(config.get("extra_special_tokens"), list):  # 4 raises unless this is a mapping
        config["additional_special_tokens"] = config.pop("extra_special_tokens")
    return config
