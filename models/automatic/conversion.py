"""Between the tensors in a model's files and those of transformers' model, by transformers' own rules.

A tensor may be renamed, or assembled from several, as a layer's fused experts are. This loads no Megatron.
"""

import copy
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    MergeModulelist,
    PrefixChange,
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
    revert_weight_conversion,
)

from models.errors import UserError
from models.files.language_model import text_weights


def open_for(model: PreTrainedModel, folder: Path) -> dict[str, Any]:
    """The lazy slices under the model's own names. A tied weight is found under each of them."""
    renamings, converters = _by_kind(get_model_conversion_mapping(model))
    state, tensors = model.state_dict(keep_vars=True), {}
    assemblies: dict[str, _Assembly] = {}
    for key, stored in sorted(text_weights(folder).items(), key=lambda item: dot_natural_key(item[0])):
        name, pattern = rename_source_key(key, renamings, converters, model.base_model_prefix, state)
        if name not in state or pattern is None:
            tensors[name if name in state else key] = stored
            continue
        rule = next(rule for rule in converters if pattern in rule.source_patterns)
        assemblies.setdefault(name, _Assembly(model, rule, name, defaultdict(list))).add(pattern, stored)
    for assembly in assemblies.values():
        tensors |= {
            name: _Assembled(assembly, name, shape) for name, shape in assembly.shapes(folder).items()
        }
    by_tensor = {id(state[name]): stored for name, stored in tensors.items() if name in state}
    return {name: by_tensor[id(x)] for name, x in state.items() if id(x) in by_tensor} | tensors


@dataclass(frozen=True)
class _Assembly:
    """One use of a rule, which makes one or more of the model's tensors."""

    model: PreTrainedModel
    rule: WeightConverter
    first: str  # of the tensors that it makes
    sources: dict[str, list[Any]]  # lazy slices, by the rule's pattern

    def add(self, pattern: str, stored: Any) -> None:
        self.sources[pattern].append(stored)

    def shapes(self, folder: Path) -> dict[str, list[int]]:
        blanks = {
            pattern: [torch.empty(each.get_shape(), device="meta") for each in stored]
            for pattern, stored in self.sources.items()
        }
        try:
            return {name: list(tensor.shape) for name, tensor in self._convert(blanks).items()}
        except (RuntimeError, ValueError) as error:
            raise UserError(f"the weights in {folder} do not make up {self.first}: {error}") from error

    def read(self, name: str, index: tuple[slice, ...]) -> Tensor:
        """Of a stack of experts, only the wanted ones are read."""
        first, wanted = self.rule.operations[0], slice(None)
        if index and isinstance(first, MergeModulelist) and first.dim == 0:
            wanted, index = index[0], (slice(None), *index[1:])
        parts = {pattern: [each[()] for each in stored[wanted]] for pattern, stored in self.sources.items()}
        return self._convert(parts)[name][index]

    def _convert(self, parts: dict[str, list[Tensor]]) -> dict[str, Tensor]:
        rule = copy.deepcopy(self.rule)
        rule.collected_tensors.update(parts)
        return rule.convert(self.first, model=self.model, config=self.model.config)


@dataclass(frozen=True)
class _Assembled:
    """Stands in for a lazy slice."""

    assembly: _Assembly
    name: str
    shape: list[int]

    def get_shape(self) -> list[int]:
        return self.shape

    def __getitem__(self, index: tuple[slice, ...]) -> Tensor:
        return self.assembly.read(self.name, index)


class StoredForm:
    """Turns the model's whole tensors into those that its files have, and that vLLM knows."""

    def __init__(self, model: PreTrainedModel) -> None:
        """The model is only looked at, and must not be in use."""
        # OLMo Hybrid's renamings are for older files, whose names vLLM does not know.
        skipped = WeightRenaming if model.config.model_type == "olmo_hybrid" else PrefixChange
        rules = [
            x for x in get_model_conversion_mapping(model, add_legacy=False) if not isinstance(x, skipped)
        ]
        self._model, model._weight_conversions = model, rules
        reverse = _by_kind([rule.reverse_transform() for rule in reversed(rules)])
        self._names: dict[str, str] = {}
        self._assembled: dict[str, list[str]] = defaultdict(list)  # the model's names, by a stored one
        for name in model.state_dict():
            self._names[name], pattern = rename_source_key(name, *reverse, reverse=True)
            if pattern is not None:
                self._assembled[self._names[name]].append(name)
        self._waiting: dict[str, Tensor] = {}

    def __call__(self, tensors: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
        """A tensor that is stored together with others waits for them, until a later call if need be."""
        for name, tensor in tensors:
            stored = self._names.get(name, name)
            if stored not in self._assembled:
                yield stored, tensor
                continue
            together = self._assembled[stored]
            self._waiting[name] = tensor.clone() if len(together) > 1 else tensor  # its bucket is reused
            if self._waiting.keys() >= set(together):
                yield from self._revert({each: self._waiting.pop(each) for each in together}).items()

    def _revert(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        stored, config = revert_weight_conversion(self._model, tensors), self._model.config
        if config.model_type == "olmo_hybrid":  # transformers 5.17 cuts its convolution into equal thirds
            (whole,), keys = tensors.values(), config.linear_num_key_heads * config.linear_key_head_dim
            return dict(zip(stored, whole.tensor_split((keys, 2 * keys)), strict=True))
        return stored


def _by_kind(rules: list[Any]) -> tuple[list[WeightRenaming], list[WeightConverter]]:
    return (
        [rule for rule in rules if isinstance(rule, WeightRenaming)],
        [rule for rule in rules if isinstance(rule, WeightConverter)],
    )
