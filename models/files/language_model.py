"""The language model within a model's files, as a text-only model with one tensor for each expert.

A multimodal checkpoint's other weights pass from its files into the export, unless its tower was trained.
"""

import copy
import json
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch import Tensor

from models.files.classifiers import is_classifier
from models.files.tower import is_tower, tower_name
from models.files.weights import copy_for, open_weights, write_weights

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

# By model_type: those that leave text to their language model alone.
MULTIMODAL: tuple[str, ...] = ("gemma3", "mistral3", "qwen3_5", "qwen3_5_moe")
MULTIMODAL += ("idefics3", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe")
MULTIMODAL += ("gemma3n", "llama4", "gemma4", "gemma4_unified")
_PROCESSOR_FILES = ("*processor_config.json", "chat_template.json")
# For each way to store a multimodal model: how its names begin, by how the text-only model's do.
_PREFIXES = (
    {"model.": "language_model.model.", "lm_head.": "language_model.lm_head."},
    {"model.": "model.language_model.", "lm_head.": "lm_head."},
    {"model.": "model.text_model.", "lm_head.": "lm_head."},
    {"model.": "model.", "lm_head.": "lm_head."},
)
_FUSED_EXPERTS = re.compile(r"(.*\.(?:mlp|\d+))\.experts\.(gate_up|down)_proj")
_KIMI_DENSE = re.compile(r"block_sparse_moe(?=\.\w+_proj)")
_MIXTRAL = {"mlp": "block_sparse_moe", "gate_proj": "w1", "up_proj": "w3", "down_proj": "w2"}


def language_config(config: "PreTrainedConfig") -> "PreTrainedConfig":
    """The config itself, or a multimodal model's `text_config` with what the outer one decides."""
    if config.model_type not in MULTIMODAL:
        return config
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    text = copy.deepcopy(config.text_config)
    text.architectures = [MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(text.model_type, text.model_type)]
    for name in "tie_word_embeddings", "eos_token_id", "quantization_config":
        if getattr(config, name, None) is not None:
            setattr(text, name, getattr(config, name))
    return text


def is_multimodal(folder: Path) -> bool:
    return model_type_of(folder) in MULTIMODAL


def language_module(folder: Path) -> str | None:
    """What transformers' base model calls its language model, if the folder's is multimodal."""
    if not is_multimodal(folder):
        return None
    return "text_model" if model_type_of(folder) == "idefics3" else "language_model"


def processor_files(folder: Path) -> list[Path]:
    return [file for pattern in _PROCESSOR_FILES for file in folder.glob(pattern)]


def text_weights(folder: Path) -> dict[str, Any]:
    """The lazy slices, as from `open_weights`. Of a multimodal model, only its language model's."""
    tensors = open_weights(folder)
    if not is_multimodal(folder):
        return tensors
    return {
        ours + name.removeprefix(theirs): stored
        for ours, theirs in _prefixes(tensors).items()
        for name, stored in tensors.items()
        if name.startswith(theirs)
    }


def language_weights(folder: Path) -> dict[str, Any]:
    """Those, with a tensor for each expert, as a port reads them."""
    tensors, hidden = text_weights(folder), _hidden_size(folder)
    tensors = dict(item for name, stored in tensors.items() for item in _by_expert(name, stored, hidden))
    if model_type_of(folder) in ("mixtral", "minimax_m2"):  # which transformers 5 renames as it fuses experts
        return {_as_mixtral(name): stored for name, stored in tensors.items()}
    if (
        model_type_of(folder) == "kimi_linear"
    ):  # transformers 5.17 saves a dense block under the experts' name
        return {_KIMI_DENSE.sub("mlp", name): stored for name, stored in tensors.items()}
    return tensors


def write_model(folder: Path, tensors: Iterable[tuple[str, Tensor]], base: Callable[[], Path]) -> None:
    """Add the weights to a folder that has its config. If that is multimodal, `base` has the rest of them."""
    write_weights(folder, _with_other_weights(folder, tensors, base()) if is_multimodal(folder) else tensors)


def _with_other_weights(
    folder: Path, tensors: Iterable[tuple[str, Tensor]], base: Path
) -> Iterator[tuple[str, Tensor]]:
    """A whole multimodal model: a language model's tensors as `base` names them, and the rest of `base`."""
    stored = open_weights(base)
    prefixes = _prefixes(stored)
    others = {tower_name(name): name for name in stored if not name.startswith((*prefixes.values(),))}
    # transformers renames older layouts only for classes of its own, so a reward model gets today's names.
    is_reward = is_classifier(json.loads((folder / "config.json").read_bytes()).get("architectures"))
    prefixes |= {"model.": f"model.{language_module(folder)}."} if is_reward else {}
    is_gemma3 = model_type_of(base) == "gemma3"

    def renamed(name: str) -> str:
        start, _, rest = name.partition(".")
        if not is_tower(name):
            return prefixes[f"{start}."] + rest
        original = others.pop(name)
        if is_gemma3:  # transformers 5.17 saves SigLIP without this level, which vLLM 0.26 needs
            original = re.sub(r"vision_tower\.(?!vision_model)", "vision_tower.vision_model.", original)
        return f"model.{rest}" if is_reward else original

    named: Iterator[tuple[str, Tensor]] = ((renamed(name), tensor) for name, tensor in tensors)
    # transformers 5.17 reads this family's experts only if they are fused.
    if model_type_of(base) == "qwen3_vl_moe":
        named = fused(named, {name: each.get_shape() for name, each in stored.items()}, _hidden_size(base))
    yield from named
    yield from ((renamed(ours), copy_for(folder, stored[theirs])) for ours, theirs in list(others.items()))


def fused(
    tensors: Iterable[tuple[str, Tensor]], shapes: dict[str, list[int]], hidden: int | None = None
) -> Iterator[tuple[str, Tensor]]:
    """The tensors, with the experts gathered in tensors of these shapes. A layer's should come together."""
    places = {own: (name, x) for name, shape in shapes.items() for own, x in _experts_in(name, shape, hidden)}
    missing = Counter(name for name, _ in places.values())
    wholes: dict[str, Tensor] = {}
    for own, tensor in tensors:
        name, expert = places.get(own, (own, None))
        if not expert:
            yield own, tensor
            continue
        if name not in wholes:
            wholes[name] = tensor.new_empty(shapes[name], device="cpu")
        replace(expert, stored=wholes[name])[...].copy_(tensor)
        missing[name] -= 1
        if not missing[name]:
            yield name, wholes.pop(name)


def _hidden_size(folder: Path) -> int | None:
    """Of the one family whose files may hold the experts transposed, as only their shapes tell."""
    if model_type_of(folder) != "qwen3_vl_moe":
        return None
    return json.loads((folder / "config.json").read_bytes())["text_config"]["hidden_size"]


def model_type_of(folder: Path) -> str | None:
    file = folder / "config.json"
    return json.loads(file.read_bytes()).get("model_type") if file.exists() else None


def _prefixes(stored: dict[str, Any]) -> dict[str, str]:
    fitting = (each for each in _PREFIXES if any(name.startswith(each["model."]) for name in stored))
    return next(fitting, _PREFIXES[0]) | {"score.": "score."}


@dataclass(frozen=True)
class _Expert:
    """Stands in for a lazy slice: some rows of one expert, in a tensor that holds them all."""

    stored: Any  # (experts, outputs, inputs)
    expert: int
    start: int
    rows: int
    transposed: bool  # `stored` is (experts, inputs, outputs)

    def get_shape(self) -> list[int]:
        return [self.rows, self.stored.get_shape()[1 if self.transposed else 2]]

    def __getitem__(self, index: Any) -> Tensor:
        rows = slice(self.start, self.start + self.rows)
        return (self.stored[self.expert, :, rows].T if self.transposed else self.stored[self.expert, rows])[
            index
        ]


def _by_expert(name: str, stored: Any, hidden: int | None) -> Iterator[tuple[str, Any]]:
    if _FUSED_EXPERTS.fullmatch(name):
        yield from (
            (own, replace(x, stored=stored)) for own, x in _experts_in(name, stored.get_shape(), hidden)
        )
    else:
        yield name, stored


def _experts_in(name: str, shape: list[int], hidden: int | None) -> Iterator[tuple[str, _Expert]]:
    """Where each expert's matrices lie, if this tensor holds any."""
    if not (match := _FUSED_EXPERTS.fullmatch(name)):
        return
    (count, outputs, inputs), parts = shape, match[2].split("_")
    transposed = hidden not in (None, outputs if parts == ["down"] else inputs)
    rows = (inputs if transposed else outputs) // len(parts)
    for expert in range(count):
        for at, part in enumerate(parts):
            yield (
                f"{match[1]}.experts.{expert}.{part}_proj.weight",
                _Expert(None, expert, at * rows, rows, transposed),
            )


def _as_mixtral(name: str) -> str:
    return ".".join(_MIXTRAL.get(part, part) for part in name.split("."))
