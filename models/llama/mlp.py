"""The feed-forward block, with or without a gate."""

from collections.abc import Callable
from functools import partial

import torch.nn.functional as F
from megatron.core.transformer import TransformerConfig
from torch import Tensor, nn
from transformers import PreTrainedConfig

from models.families.blueprint import Blueprint
from models.parallel.compiled import fused
from models.parallel.layers import ColumnLinear, RowLinear, own_part
from models.sizes import sizes_of

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "relu": F.relu,
    "relu2": lambda hidden: F.relu(hidden).square(),
    "gelu": F.gelu,
    **dict.fromkeys(("gelu_new", "gelu_fast", "gelu_pytorch_tanh"), partial(F.gelu, approximate="tanh")),
}


class ParallelLlamaMLP(nn.Module):
    def __init__(
        self, config: PreTrainedConfig, family: Blueprint, parallel: TransformerConfig, layer: str
    ) -> None:
        super().__init__()
        names, hidden, width = family.names, config.hidden_size, own_part(sizes_of(config).mlp_width)
        self.activation, self.gated = family.activation, len(names.mlp_in) == 2
        spans = [(f"{layer}.{name}", width) for name in names.mlp_in]
        self.up = ColumnLinear(parallel, hidden, spans, family.mlp_bias, family.transposed)
        self.down = RowLinear(
            parallel, f"{layer}.{names.mlp_out}", width, hidden, family.mlp_bias, family.transposed
        )

    def forward(self, hidden: Tensor) -> Tensor:
        return self.down(_activate(self.up(hidden), self.activation, self.gated))


@fused
def _activate(hidden: Tensor, activation: str, gated: bool) -> Tensor:
    if not gated:
        return _ACTIVATIONS[activation](hidden)
    gate, up = hidden.chunk(2, -1)
    return _ACTIVATIONS[activation](gate) * up
