"""Gemma 4's per-layer embeddings: a narrow input for each layer, and the block that adds it.

Their projections are small, so every rank holds them whole and applies them to its own tokens.
"""

import torch.nn.functional as F
from megatron.core.transformer import TransformerConfig
from torch import Tensor, nn
from transformers import PreTrainedConfig

from models.families.blueprint import Blueprint
from models.llama.mlp import activate
from models.llama.shared import INPUT, Shared
from models.parallel.embedding import Embedding
from models.parallel.layers import new_parameter, replicated
from models.parallel.norms import RMSNorm
from models.parallel.packing import Pack


class LayerInputs(nn.Module):
    """Each is a row of a second table plus a projection of the token's embedding."""

    def __init__(self, config: PreTrainedConfig, family: Blueprint, parallel: TransformerConfig) -> None:
        super().__init__()
        self.width = width = family.layer_input_width
        widths, table = config.num_hidden_layers * width, "model.embed_tokens_per_layer.weight"
        self.table = Embedding(parallel, table, config.vocab_size, widths, scale=width**0.5)
        self.projection = _whole(parallel, "model.per_layer_model_projection", widths, config.hidden_size)
        self.norm = RMSNorm(parallel, "model.per_layer_projection_norm", width, family.norm_eps)

    def forward(self, embedded: Tensor, pack: Pack) -> Shared:
        by_layer = len(embedded), -1, self.width
        projected = F.linear(embedded, self.projection) * embedded.shape[2] ** -0.5
        inputs = self.norm(projected.view(by_layer)) + self.table(pack.ids, pack.positions).view(by_layer)
        return {(INPUT, layer): own for layer, own in enumerate((inputs * 0.5**0.5).split(1, 1))}


class LayerInputBlock(nn.Module):
    def __init__(self, family: Blueprint, parallel: TransformerConfig, layer: str, hidden: int) -> None:
        super().__init__()
        self.activation, width = family.activation, family.layer_input_width
        self.gate = _whole(parallel, f"{layer}.per_layer_input_gate", width, hidden)
        self.out = _whole(parallel, f"{layer}.per_layer_projection", hidden, width)
        self.norm = RMSNorm(parallel, f"{layer}.post_per_layer_input_norm", hidden, family.norm_eps)

    def forward(self, hidden: Tensor, own_input: Tensor) -> Tensor:
        gate = activate(F.linear(hidden, self.gate), self.activation, False)
        return self.norm(F.linear(gate * own_input, self.out))


def _whole(parallel: TransformerConfig, module: str, outputs: int, inputs: int) -> nn.Parameter:
    return new_parameter(
        parallel, f"{module}.weight", replicated(outputs, parallel.sequence_parallel), inputs
    )
