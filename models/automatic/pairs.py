"""Attention and feed-forward blocks whose inner width can stay divided, so that they communicate once."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from models.automatic.cuts import Cut, obstacle, source_of

# The layers that open a block, and those that may close it, as transformers' models name them.
_ATTENTION = {
    ("q_proj", "k_proj", "v_proj"): ("o_proj", "out_proj", "dense"),
    ("qkv_proj",): ("o_proj",),
    ("self.query", "self.key", "self.value"): ("output.dense",),
    ("attention.query", "attention.key", "attention.value"): ("output.dense",),
    ("q_lin", "k_lin", "v_lin"): ("out_lin",),
}
_FEED_FORWARD = {
    ("gate_proj", "up_proj"): ("down_proj",),
    ("gate_up_proj",): ("down_proj",),
    ("fc1",): ("fc2",),
    ("intermediate.dense",): ("output.dense",),
    ("lin1",): ("lin2",),
    ("fc_in",): ("fc_out",),
    ("c_fc",): ("c_proj",),
    ("dense_h_to_4h",): ("dense_4h_to_h",),
}
_FUSED = ("qkv_proj", "gate_up_proj")
_PER_HEAD = re.compile("alibi|position_bias|relative|head_mask|sinks")
_HEAD_WIDTHS = ("head_dim", "head_size", "attention_head_size")


@dataclass(frozen=True)
class Pair:
    """Names count from the model's root."""

    cuts: dict[str, Cut]
    attention: str | None = None  # the module that must be told that it has fewer heads
    summed: list[str] = field(default_factory=list)  # modules that see only this rank's heads


def find_pairs(model: nn.Module, styles: dict[str, str], tp: int) -> Iterator[Pair]:
    """By the `styles` of the model's own plan, and by structure where that plan is silent."""
    for name, block in model.named_modules():
        inner = {
            child: styles[key] for child, _ in block.named_children() if (key := f"{name}.{child}") in styles
        }
        # transformers gathers a fused layer's outputs only since it cannot cut each of its parts.
        if inner and not inner.keys() & _FUSED:
            found = [_planned(block, inner, tp)]
        else:
            found = [
                _by_structure(block, opening, closing, table is _ATTENTION, tp)
                for table in (_ATTENTION, _FEED_FORWARD)
                for opening, candidates in table.items()
                for closing in candidates
            ]
        for pair in filter(None, found):
            cuts = {f"{name}.{layer}": cut for layer, cut in pair.cuts.items()}
            if name and not any(obstacle(model, layer) for layer in cuts):
                attention = None if pair.attention is None else f"{name}.{pair.attention}".rstrip(".")
                yield Pair(cuts, attention, [f"{name}.{module}" for module in pair.summed])


def _planned(block: Any, styles: dict[str, str], tp: int) -> Pair | None:
    """The block as a pair, if the model's own plan covers all its weights and its heads divide evenly."""
    opening, closing, summed = (
        [name for name, style in styles.items() if style == wanted]
        for wanted in ("colwise", "rowwise", "replicated_with_grad_allreduce")
    )
    followed = {*opening, *closing, *summed}
    if (
        not opening
        or len(closing) != 1
        or _holders(block) - followed
        or not _linear(block, *opening, *closing)
    ):
        return None
    head = _head_width(block)
    if any(getattr(block, name).out_features % (tp * (head or 1)) for name in opening):
        return None
    cuts = dict.fromkeys(opening, Cut("outputs", True)) | {closing[0]: Cut("inputs", True)}
    return Pair(cuts, "" if head else None, summed)


def _by_structure(
    block: Any, opening: tuple[str, ...], closing: str, attention: bool, tp: int
) -> Pair | None:
    """The block as a pair, if it has these layers and nothing between them needs the whole width."""
    if not _linear(block, *opening, closing):
        return None
    home = opening[0].rpartition(".")[0]
    core, last = block.get_submodule(home), block.get_submodule(closing)
    inner, widths = last.in_features, [block.get_submodule(name).out_features for name in opening]
    if opening[0] in _FUSED:
        widths = [inner, *[(widths[0] - inner) // 2] * 2] if attention else [inner, widths[0] - inner]
    others = _holders(core) - {name.rpartition(".")[2] for name in (*opening, closing)}
    if attention:
        head, source = _head_width(core), source_of(core)
        standard = (
            head and "ALL_ATTENTION_FUNCTIONS" in source and not _PER_HEAD.search(source) and not others
        )
        if not standard or widths[0] != inner or any(width % (tp * head) for width in widths):
            return None
    else:
        # A layer may hold its feed-forward weights beside its norms, which their width tells apart.
        between = (x for name, x in core.named_parameters() if name.partition(".")[0] in others)
        divided = {inner, sum(widths)} if opening[0] in _FUSED else {inner}
        if (
            set(widths) != {inner}
            or inner < tp
            or any(divided & set(x.shape) or x.numel() == 1 for x in between)
        ):
            return None
    first = Cut("outputs", True, tuple(widths) if opening[0] in _FUSED else ())
    return Pair(dict.fromkeys(opening, first) | {closing: Cut("inputs", True)}, home if attention else None)


def _linear(block: nn.Module, *names: str) -> bool:
    try:
        return all(isinstance(block.get_submodule(name), nn.Linear) for name in names)
    except AttributeError:
        return False


def _holders(block: nn.Module) -> set[str]:
    """The children that have parameters, and the block's own parameters."""
    return {name.partition(".")[0] for name, _ in block.named_parameters()}


def _head_width(block: nn.Module) -> int:
    return next((getattr(block, name) for name in _HEAD_WIDTHS if hasattr(block, name)), 0)
