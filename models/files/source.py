"""A model's folder, config, tokenizer and stop tokens."""

import copy
import json
import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

from models.errors import UserError
from models.files import storage

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedTokenizerBase

_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_SMALL_FILES = ["*.json", "*.txt", "*.model", "*.jinja"]


def locate(path: str, key: str, weights: bool = True) -> Path:
    """The folder of a local model, or of one on the hub or at a URL after downloading it."""
    folder = Path(path.removeprefix("file://")).expanduser()
    patterns = [*_SMALL_FILES, "model*.safetensors"] if weights else _SMALL_FILES
    if storage.is_url(path):
        folder = storage.fetch(path, key, patterns)
    elif not folder.is_dir():
        # `runs/mistyped` has the shape of a hub id, but is none where `runs` exists.
        if not _HUB_ID.fullmatch(path) or Path(folder.parts[0]).exists():
            raise UserError(f"{key}: there is no folder {path}")
        folder = _download(path, key, patterns)
    if not (folder / "config.json").is_file():
        raise UserError(f"{key}: {path} has no config.json; it must hold a model in Hugging Face format")
    if weights and not any(folder.glob("*.safetensors")):
        raise UserError(f"{key}: {path} has no safetensors weights; write them with save_pretrained")
    return folder.resolve()


def _download(name: str, key: str, patterns: list[str]) -> Path:
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(name, allow_patterns=patterns, ignore_patterns=["*/*"]))
    except Exception as error:
        reason = " ".join(str(error).split())[:1000]  # the first line has only the status
        if getattr(getattr(error, "response", None), "status_code", None) in (401, 403):
            reason += (
                " If the model is gated or private, ask for access on its page, and set HF_TOKEN to a "
                "token of that account."
            )
        raise UserError(f"{key}: {name} is no folder, and the hub did not supply it: {reason}") from error


def read_config(folder: Path, overrides: dict[str, Any], key: str) -> "PreTrainedConfig":
    from transformers import AutoConfig

    try:
        config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:
        raise UserError(f"{key}: cannot read {folder / 'config.json'}: {error}") from error
    if not overrides:
        return config
    values, changes = config.to_dict(), dict(overrides)
    if "rope_parameters" in values:
        # transformers 5 would drop the 4.x spellings silently beside its own.
        rope = {**(changes.pop("rope_scaling", None) or {}), **(changes.pop("rope_parameters", None) or {})}
        if "type" in rope:
            rope["rope_type"] = rope.pop("type")
        if "rope_theta" in changes:
            rope["rope_theta"] = changes.pop("rope_theta")
        if overrides.get("rope_scaling", {}) is None:
            values["rope_parameters"] = {"rope_theta": values["rope_parameters"]["rope_theta"]}
        values["rope_parameters"] |= rope
    for name in changes.keys() - values.keys():
        raise UserError(f"model.config.{name}: the model's config has only {', '.join(sorted(values))}")
    try:
        return type(config).from_dict(values | changes)
    except Exception as error:
        raise UserError(f"model.config: {error}") from error


def without_quantization(config: "PreTrainedConfig") -> "PreTrainedConfig":
    """A copy that describes the weights as they are once loaded."""
    plain = copy.deepcopy(config)
    vars(plain).pop("quantization_config", None)
    return plain


def load_tokenizer(folder: Path, key: str) -> "PreTrainedTokenizerBase":
    from transformers import AutoTokenizer

    # Without these files transformers 5.17 makes up a tokenizer that knows no word.
    if not any(any(folder.glob(name)) for name in ("tokenizer.json", "*.model", "vocab.*")):
        raise UserError(f"{key}: {folder} has no tokenizer; add it with tokenizer.save_pretrained")
    try:
        return AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:
        raise UserError(f"{key}: cannot load the tokenizer in {folder}: {error}") from error


def stop_ids(folder: Path, config: "PreTrainedConfig", tokenizer: "PreTrainedTokenizerBase") -> list[int]:
    """Every token that the tokenizer, the config or `generation_config.json` calls an end."""
    file = folder / "generation_config.json"
    try:
        generation = json.loads(file.read_bytes()) if file.exists() else {}
    except ValueError as error:
        raise UserError(f"cannot read {file}: {error}") from error
    named = (tokenizer.eos_token_id, config.eos_token_id, generation.get("eos_token_id"))
    tokens = {token for ids in named for token in (ids if isinstance(ids, list) else [ids])}
    return sorted(token for token in tokens if token is not None)
