"""The remove-padding decoder layer."""

from megatron.core.transformer import TransformerConfig
from torch import Tensor, nn
from transformers import PreTrainedConfig

from models.llama.attention import Attention, Rotation
from models.llama.mlp import MLP
from models.parallel.layers import RMSNorm
from models.parallel.packing import Pack


class DecoderLayer(nn.Module):
    def __init__(self, config: PreTrainedConfig, parallel: TransformerConfig, name: str) -> None:
        super().__init__()
        size, eps = config.hidden_size, config.rms_norm_eps
        self.attention_norm = RMSNorm(parallel, f"{name}.input_layernorm", size, eps)
        self.attention = Attention(config, parallel, f"{name}.self_attn")
        self.mlp_norm = RMSNorm(parallel, f"{name}.post_attention_layernorm", size, eps)
        self.mlp = MLP(config, parallel, f"{name}.mlp")

    def forward(
        self,
        hidden: Tensor,  # (tokens / sp, 1, hidden)
        pack: Pack,
        rotation: Rotation,
    ) -> Tensor:
        hidden = hidden + self.attention(self.attention_norm(hidden), pack, rotation)
        return hidden + self.mlp(self.mlp_norm(hidden))
