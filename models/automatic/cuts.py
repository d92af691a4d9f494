"""How one layer is divided, and which layers can be swapped for a divided one."""

import inspect
import re
from dataclasses import dataclass
from functools import cache
from typing import Literal

from torch import nn


@dataclass(frozen=True)
class Cut:
    along: Literal["outputs", "inputs", "experts"]  # of an embedding, its rows are the inputs
    # In a pair, the first layers leave their outputs divided and the last takes them so. Any other layer
    # takes and gives whole tensors, which is right whatever the model does around it.
    paired: bool = False
    parts: tuple[int, ...] = ()  # the widths of fused outputs, each of which is divided


def source_of(module: nn.Module) -> str:
    """What a module's class adds to torch's and transformers' base classes, apart from setting itself up."""
    return _source(type(module).__mro__)


@cache
def _source(bases: tuple[type, ...]) -> str:
    own = [
        base for base in bases if not base.__module__.startswith(("torch.", "transformers.modeling_utils"))
    ]
    members = (member for base in own for name, member in vars(base).items() if "init" not in name)
    return "\n".join(inspect.getsource(member) for member in members if inspect.isfunction(member))


def reads(module: nn.Module, path: str) -> bool:
    """Whether the module's code uses the values of this parameter of its own or of a descendant."""
    return bool(re.search(rf"self\.{re.escape(path)}\b(?!\.(dtype|device))", source_of(module)))


def takes_routes(module: nn.Module) -> bool:
    """Whether it has transformers' interface for fused experts: tokens, their experts and their weights."""
    return hasattr(module, "has_gate")


def count_experts(module: nn.Module) -> int:
    """How many experts its parameters stack, or 0 if it is no module of fused experts that can be divided."""
    if not takes_routes(module) and type(module).__name__ != "Llama4TextExperts":
        return 0
    counts = {0 if "." in name else len(each) for name, each in module.named_parameters()}
    return counts.pop() if len(counts) == 1 else 0


def obstacle(model: nn.Module, name: str) -> str | None:
    """Why this linear layer, convolution or embedding must stay whole, if so."""
    layer, steps = model.get_submodule(name), name.split(".")
    if isinstance(layer, nn.Embedding):
        # A subclass that only shifts the ids or scales the rows keeps working over a divided table.
        plain = type(layer).forward is nn.Embedding.forward or "super().forward(" in source_of(layer)
        if not plain or layer.max_norm or reads(layer, "weight"):
            return f"{type(layer).__name__} does more than look rows up"
    elif type(layer) not in (nn.Linear, nn.Conv2d) or nn.utils.parametrize.is_parametrized(layer):
        return f"{type(layer).__name__} has no parallel counterpart"
    elif isinstance(layer, nn.Conv2d) and layer.groups > 1:
        return "it is a grouped convolution"
    for depth in range(len(steps)):
        owner, path = model.get_submodule(".".join(steps[:depth])), ".".join(steps[depth:])
        if reads(owner, f"{path}.weight") or reads(owner, f"{path}.bias"):
            return f"{type(owner).__name__} uses its weights directly"
    return None
