"""The SwiGLU feed-forward block."""

import torch.nn.functional as F
from megatron.core.transformer import TransformerConfig
from torch import Tensor, nn
from transformers import PreTrainedConfig

from models.parallel.layers import column_linear, fused, own_part, row_linear


class MLP(nn.Module):
    def __init__(self, config: PreTrainedConfig, parallel: TransformerConfig, name: str) -> None:
        super().__init__()
        width = own_part(config.intermediate_size)
        spans = {f"{name}.gate_proj": width, f"{name}.up_proj": width}
        self.gate_up = column_linear(parallel, config.hidden_size, spans, config.mlp_bias)
        self.down = row_linear(parallel, f"{name}.down_proj", width, config.hidden_size, config.mlp_bias)

    def forward(self, hidden: Tensor) -> Tensor:
        gate_up, _ = self.gate_up(hidden)
        output, _ = self.down(_swiglu(gate_up))
        return output


@fused
def _swiglu(gate_up: Tensor) -> Tensor:
    gate, up = gate_up.chunk(2, -1)
    return F.silu(gate) * up
