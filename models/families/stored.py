"""From a model's files to the trainer's tensors, and back. Without a port, names and shapes may differ."""

from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch import Tensor

from models.families import blueprint_of, is_ported
from models.files.export import named_base
from models.files.language_model import fused, language_weights, write_model
from models.files.untrained import untrained_weights
from models.files.weights import copy_for

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

type Tensors = Iterable[tuple[str, Tensor]]


def trainers_weights(config: "PreTrainedConfig", folder: Path) -> dict[str, Any]:
    """The lazy slices of a language model, as the trainer names and shapes them."""
    if is_ported(config):
        return language_weights(folder)
    from models.automatic.conversion import open_for  # slow to import, and a port has no need of it

    return open_for(_outline(config), folder)


def stored_form(config: "PreTrainedConfig") -> Callable[[Tensors], Tensors]:
    """What turns the trainer's whole tensors into those of the model's files, which vLLM's loaders take."""
    if is_ported(config):
        return iter
    from models.automatic.conversion import StoredForm

    return StoredForm(_outline(config))


def write_export(
    folder: Path, tensors: Tensors, config: "PreTrainedConfig", base: Callable[[], Path]
) -> None:
    """Add the weights to a folder that has its config. If that names a base, `base` has untrained ones."""

    def complete() -> Iterator[tuple[str, Tensor]]:
        rest = untrained_weights(config, base()) if named_base(folder) else {}
        for name, tensor in fused(stored_form(config)(tensors), _fused_shapes(config)):
            rest.pop(name, None)
            yield name, tensor
        yield from ((name, copy_for(folder, stored)) for name, stored in rest.items())

    write_model(folder, complete(), base)


def _fused_shapes(config: "PreTrainedConfig") -> dict[str, list[int]]:
    """Of the tensors in which an export must hold all of a layer's experts."""
    family = blueprint_of(config)
    if not (family and (experts := family.experts) and experts.fused_in_files):
        return {}
    count, width, hidden = experts.count, experts.width, config.hidden_size
    shapes = {"gate_up_proj": [count, 2 * width, hidden], "down_proj": [count, hidden, width]}
    blocks = (experts.within(f"{family.names.layers}.{layer}") for layer in experts.layers)
    return {f"{block}.experts.{name}": shape for block in blocks for name, shape in shapes.items()}


def _outline(config: "PreTrainedConfig") -> Any:
    from transformers import AutoModelForCausalLM

    from models.automatic.meta_model import outline

    return outline(AutoModelForCausalLM, config)
