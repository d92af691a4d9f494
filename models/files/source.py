"""A model's folder, config, tokenizer and stop tokens."""

import copy
import glob
import json
import shlex
from collections.abc import Iterable
from pathlib import Path, PurePath
from typing import TYPE_CHECKING, Any

from models.errors import UserError
from models.files import hub, storage
from models.files.language_model import language_config, model_type_of
from models.files.weights import SINGLE_FILE, WEIGHT_FILES, indexed_files, weight_files

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedTokenizerBase

_SMALL_FILES = ("*.json", "*.txt", "*.model", "*.jinja", "additional_chat_templates/*.jinja")


def locate(path: str, key: str, weights: bool = True) -> Path:
    """The folder of a local model, or of one on the hub or at a URL after downloading it."""
    folder = Path(path.removeprefix("file://")).expanduser()
    if storage.is_url(path):
        folder = storage.fetch(path, key, _SMALL_FILES)
        if weights:
            listed = map(glob.escape, indexed_files(folder))
            folder = storage.fetch(path, key, [*_SMALL_FILES, WEIGHT_FILES, *listed])
    elif not folder.is_dir():
        if not hub.is_hub_id(path):
            raise UserError(f"{key}: there is no folder {path}")
        folder = _download(path, key, weights)
    if not (folder / "config.json").is_file():
        raise UserError(f"{key}: {path} has no config.json; it must hold a model in Hugging Face format")
    if weights and not any(folder.glob("*.safetensors")):
        raise UserError(
            f"{key}: {path} has no safetensors weights. If it has PyTorch's .bin files, which are pickles, "
            f"and you trust them, this converts it:\n  {_conversion(path, folder)}\nThen set {key}=converted"
        )
    return folder.resolve()


def _conversion(path: str, folder: Path) -> str:
    """A shell command that keeps the model's class and its precision."""
    script = (
        "import sys, transformers as t; path = sys.argv[1]; "
        "kinds = t.AutoConfig.from_pretrained(path).architectures or ['AutoModelForCausalLM']; "
        "getattr(t, kinds[0]).from_pretrained(path).save_pretrained('converted'); "
        "t.AutoTokenizer.from_pretrained(path).save_pretrained('converted')"
    )
    source = hub.repository(path) if hub.is_hub_id(path) else str(folder)
    return f'python -c "{script}" {shlex.quote(source)}'


def _download(name: str, key: str, weights: bool) -> Path:
    files = hub.list_files(name, key)
    folder = hub.snapshot(name, hub.COMMITS[name])
    hub.complete(folder, name, key, _matching(files, *_SMALL_FILES))
    if weights:
        listed = [] if SINGLE_FILE in files else indexed_files(folder)
        hub.complete(folder, name, key, {*_matching(files, WEIGHT_FILES), *listed})
    return folder


def used_files(folder: Path) -> list[str]:
    """The names of those files in a model's folder that are ever read."""
    weights = [str(file.relative_to(folder)) for file in weight_files(folder)]
    return _matching(storage.files_in(folder), *_SMALL_FILES) + weights


def _matching(files: Iterable[str], *patterns: str) -> list[str]:
    return [file for file in files if any(PurePath("/", file).match(f"/{each}") for each in patterns)]


def read_config(folder: Path, overrides: dict[str, Any], key: str, whole: bool = False) -> "PreTrainedConfig":
    """Of a multimodal model this is its language model's, unless the `whole` one is wanted."""
    from transformers import AutoConfig

    try:
        stated = json.loads((folder / "config.json").read_bytes())
        config = _renamed_config(folder) or AutoConfig.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:
        raise UserError(f"{key}: cannot read {folder / 'config.json'}: {error}") from error
    vars(config).pop("auto_map", None)  # it names the model's own code, which no export has
    if config.model_type == "minimax_m2" and stated.get("rotary_dim"):
        # transformers 5.17 overlooks this key of the published models, and would rotate whole heads.
        config.rope_parameters.setdefault("partial_rotary_factor", config.rotary_dim / config.head_dim)
    config = config if whole else language_config(config)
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


def _renamed_config(folder: Path) -> "PreTrainedConfig | None":
    """Kimi K2's, which is DeepSeek-V3 under a name that transformers lacks."""
    from transformers import AutoConfig

    if model_type_of(folder) != "kimi_k2":
        return None
    stated = json.loads((folder / "config.json").read_bytes())
    return AutoConfig.for_model(**stated | {"model_type": "deepseek_v3"})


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
    if (folder / "tiktoken.model").exists() and not (folder / "tokenizer.json").exists():
        raise UserError(
            f"{key}: {folder} has its tokenizer only as tiktoken.model, and how that splits text is in the "
            "model's own code, which is never run. Add a tokenizer.json, as docs/models.md shows for Kimi"
        )
    try:
        config = _renamed_config(folder)
        tokenizer = AutoTokenizer.from_pretrained(folder, config=config, trust_remote_code=False)
        # A processor's template. Beside it, Qwen2.5-VL's tokenizer_config.json has one for text alone.
        keeps_own = "image" in str(tokenizer.chat_template) or (folder / "chat_template.jinja").exists()
        if not keeps_own and (file := folder / "chat_template.json").exists():
            tokenizer.chat_template = json.loads(file.read_bytes())["chat_template"]
    except Exception as error:
        raise UserError(f"{key}: cannot load the tokenizer in {folder}: {error}") from error
    # This class reads SentencePiece's file without the space that it puts in front of a text.
    if type(tokenizer).__name__ == "TokenizersBackend" and not (folder / "tokenizer.json").exists():
        script = "import sys, transformers as t; path = sys.argv[1]; "
        script += "t.LlamaTokenizer.from_pretrained(path).save_pretrained(path)"
        raise UserError(
            f"{key}: {folder} has no tokenizer.json, and does not name its tokenizer's class. If that is "
            f"Llama's or Mistral's, this adds both:\n  python -c \"{script}\" {shlex.quote(str(folder))}"
        )
    return tokenizer


def stop_ids(folder: Path, config: "PreTrainedConfig", tokenizer: "PreTrainedTokenizerBase") -> list[int]:
    """Every token that the tokenizer, the config or `generation_config.json` calls an end."""
    file = folder / "generation_config.json"
    try:
        generation = json.loads(file.read_bytes()) if file.exists() else {}
    except ValueError as error:
        raise UserError(f"cannot read {file}: {error}") from error
    named = (tokenizer.eos_token_id, getattr(config, "eos_token_id", None), generation.get("eos_token_id"))
    tokens = {token for ids in named for token in (ids if isinstance(ids, list) else [ids])}
    return sorted(token for token in tokens if token is not None)
