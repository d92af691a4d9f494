"""Which layers of a transformers model are divided, and how. This loads no Megatron."""

import re
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

from torch import nn

from models.automatic.cuts import Cut, count_experts, obstacle, reads
from models.automatic.pairs import Pair, find_pairs

_FEWEST_ROWS = 16  # a smaller table, such as that of token types, is not worth a reduction


@dataclass(frozen=True)
class Plan:
    cuts: dict[str, Cut]  # by module
    pairs: list[Pair]
    whole: dict[str, str]  # modules with a weight matrix that every rank holds, and why

    def remark(self) -> str | None:
        """What was not sharded."""
        lines = {re.sub(r"\.\d+(?=\.|$)", ".*", name): reason for name, reason in self.whole.items()}
        listed = "".join(f"\n  {name}: {reason}" for name, reason in lines.items())
        return f"these stay whole on every tensor-parallel rank:{listed}" if lines else None


def plan_for(model: Any, tp: int) -> Plan:
    """Divide blocks as pairs where possible, and other layers alone. The rest stays whole, with a reason."""
    modules = dict(model.named_modules())
    own = {re.compile(key.replace("*", r"\d+")): style for key, style in (model.tp_plan or {}).items()}
    styles = {name: style for name in modules for pattern, style in own.items() if pattern.fullmatch(name)}
    pairs = list(find_pairs(model, styles, tp))
    cuts, whole = {name: cut for pair in pairs for name, cut in pair.cuts.items()}, {}
    for name, module in modules.items():
        if name in cuts or not any(sum(size > 1 for size in x.shape) > 1 for x in module.parameters(False)):
            continue
        if count_experts(module) >= tp:
            cuts[name] = Cut("experts")
        elif count_experts(module):
            whole[name] = "there are fewer experts than ranks"
        elif not isinstance(module, nn.Linear | nn.Conv2d | nn.Embedding):
            whole[name or "the model's own parameters"] = (
                f"{type(module).__name__} has no parallel counterpart"
            )
        elif reason := obstacle(model, name):
            whole[name] = reason
        elif cut := _alone(module, styles.get(name, ""), tp):
            cuts[name] = cut
    for name, other in _tied_unlike(model, cuts).items():
        del cuts[name]
        whole[name] = f"it shares a weight with {other}"
    return Plan(cuts, pairs, whole)


def _alone(layer: nn.Module, style: str, tp: int) -> Cut | None:
    """The cut of a layer that belongs to no pair, or `None` if it is too small to divide."""
    first, second = layer.weight.shape[:2]  # type: ignore[index]
    if isinstance(layer, nn.Embedding):
        return Cut("inputs") if first >= max(tp, _FEWEST_ROWS) else None
    by_inputs = second > first if isinstance(layer, nn.Conv2d) else style.startswith("rowwise")
    return Cut("inputs" if by_inputs else "outputs") if (second if by_inputs else first) >= tp else None


def _tied_unlike(model: nn.Module, cuts: dict[str, Cut]) -> dict[str, str]:
    """Each layer with a parameter that another module uses and would divide otherwise, with that module."""
    users: dict[nn.Parameter, dict[str, int | None]] = defaultdict(dict)  # the dimension that each divides
    for path, parameter in model.named_parameters(remove_duplicate=False):
        name, _, attribute = path.rpartition(".")
        module, cut = model.get_submodule(name), cuts.get(name)
        if cut:
            users[parameter][name] = 0 if isinstance(module, nn.Embedding) or cut.along == "outputs" else 1
        elif isinstance(module, nn.Linear | nn.Embedding | nn.Conv2d) or reads(module, attribute):
            users[parameter][name] = None
    return {
        name: other
        for dims in users.values()
        for name in dims.keys() & cuts.keys()
        for other in dims
        if dims[other] != dims[name]
    }
