"""The feed-forward block, with or without a gate."""

from collections.abc import Callable, Sequence
from functools import partial

import torch.nn.functional as F
from megatron.core.transformer import TransformerConfig
from torch import Tensor, nn

from models.families.blueprint import Blueprint
from models.parallel.compiled import fused
from models.parallel.layers import ColumnLinear, RowLinear, own_part

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "relu": F.relu,
    "relu2": lambda hidden: F.relu(hidden).square(),
    "gelu": F.gelu,
    **dict.fromkeys(("gelu_new", "gelu_fast", "gelu_pytorch_tanh"), partial(F.gelu, approximate="tanh")),
}


class ParallelLlamaMLP(nn.Module):
    def __init__(
        self, family: Blueprint, parallel: TransformerConfig, modules: Sequence[str], hidden: int, width: int
    ) -> None:
        """`modules` are the one or two projections in, and then the one out."""
        super().__init__()
        *inputs, output = modules
        self.activation, self.gated, own = family.activation, len(inputs) == 2, own_part(width)
        self.up = ColumnLinear(
            parallel, hidden, [(x, own) for x in inputs], family.mlp_bias, family.transposed
        )
        self.down = RowLinear(parallel, output, own, hidden, family.mlp_bias, family.transposed)

    def forward(self, hidden: Tensor) -> Tensor:
        return self.down(activate(self.up(hidden), self.activation, self.gated))


@fused
def activate(hidden: Tensor, activation: str, gated: bool) -> Tensor:
    return _activated(hidden, activation, gated)


@fused
def activate_and_weigh(hidden: Tensor, weights: Tensor, activation: str, gated: bool) -> Tensor:
    """With a float32 weight for each row."""
    return (_activated(hidden, activation, gated) * weights[:, None]).to(hidden.dtype)


def _activated(hidden: Tensor, activation: str, gated: bool) -> Tensor:
    if not gated:
        return _ACTIVATIONS[activation](hidden)
    gate, up = hidden.chunk(2, -1)
    return _ACTIVATIONS[activation](gate) * up
