"""The remove-padding decoder layer."""

from megatron.core.transformer import TransformerConfig
from torch import Tensor, nn
from transformers import PreTrainedConfig

from models.families.blueprint import Blueprint
from models.llama.attention import ParallelLlamaAttention
from models.llama.mlp import ParallelLlamaMLP
from models.llama.rotary import Rotation
from models.parallel.norms import NORMS
from models.parallel.packing import Pack


class ParallelLlamaDecoderLayer(nn.Module):
    def __init__(
        self, config: PreTrainedConfig, family: Blueprint, parallel: TransformerConfig, name: str
    ) -> None:
        super().__init__()
        norm, size, eps = NORMS[family.norm], config.hidden_size, family.norm_eps
        self.family = family
        self.attention_norm = norm(parallel, f"{name}.{family.names.attention_norm}", size, eps)
        self.attention = ParallelLlamaAttention(config, family, parallel, name)
        self.mlp_norm = norm(parallel, f"{name}.{family.names.mlp_norm}", size, eps)
        self.mlp = ParallelLlamaMLP(config, family, parallel, name)

    def forward(
        self,
        hidden: Tensor,  # (tokens / sp, 1, hidden)
        pack: Pack,
        rotation: Rotation | None,
    ) -> Tensor:
        multiplier = self.family.residual_multiplier
        attended = hidden.add(self.attention(self.attention_norm(hidden), pack, rotation), alpha=multiplier)
        mlp_input = hidden if self.family.parallel_residual else attended
        return attended.add(self.mlp(self.mlp_norm(mlp_input)), alpha=multiplier)
