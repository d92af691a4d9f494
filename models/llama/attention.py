"""Grouped-query attention with rotary positions."""

import torch
from megatron.core import parallel_state
from megatron.core.transformer import TransformerConfig
from torch import Tensor, nn
from transformers import PreTrainedConfig

from models.parallel.attention import attend
from models.parallel.layers import column_linear, fused, row_linear
from models.parallel.packing import Pack
from models.parallel.spans import split_heads

type Rotation = tuple[Tensor, Tensor]  # cosines and sines, each (tokens, 1, head_dim / 2)


class Attention(nn.Module):
    def __init__(self, config: PreTrainedConfig, parallel: TransformerConfig, name: str) -> None:
        super().__init__()
        group = parallel_state.get_tensor_model_parallel_group()
        q, kv = split_heads(config.num_attention_heads, config.num_key_value_heads, group.size())[
            group.rank()
        ]
        self.heads, self.head_dim = (len(q), len(kv), len(kv)), config.head_dim
        q, kv = q * self.head_dim, kv * self.head_dim
        spans = {f"{name}.q_proj": q, f"{name}.k_proj": kv, f"{name}.v_proj": kv}
        self.qkv = column_linear(parallel, config.hidden_size, spans, config.attention_bias)
        self.out = row_linear(parallel, f"{name}.o_proj", q, config.hidden_size, config.attention_bias)

    def forward(self, hidden: Tensor, pack: Pack, rotation: Rotation) -> Tensor:
        qkv, _ = self.qkv(hidden)
        query, key, value = _split_and_rotate(qkv.view(len(qkv), -1, self.head_dim), self.heads, *rotation)
        output, _ = self.out(attend(query, key, value, pack).reshape(len(qkv), 1, -1))
        return output


@fused
def _split_and_rotate(qkv: Tensor, heads: tuple[int, ...], cos: Tensor, sin: Tensor) -> tuple[Tensor, ...]:
    def rotate(tensor: Tensor) -> Tensor:
        first, second = tensor.float().chunk(2, 2)
        return torch.cat([first * cos - second * sin, second * cos + first * sin], 2).to(tensor.dtype)

    query, key, value = qkv.split(heads, 1)
    return rotate(query), rotate(key), value.contiguous()
