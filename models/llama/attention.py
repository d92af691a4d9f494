"""Grouped-query attention, with rotary positions where the family has them."""

import torch
from megatron.core import parallel_state
from megatron.core.transformer import TransformerConfig
from torch import Tensor, nn
from transformers import PreTrainedConfig

from models.families.blueprint import Blueprint
from models.llama.rotary import Rotation
from models.parallel.attention import attend
from models.parallel.compiled import fused
from models.parallel.layers import ColumnLinear, RowLinear
from models.parallel.norms import RMSNorm
from models.parallel.packing import Pack
from models.parallel.spans import split_heads, stacked
from models.sizes import sizes_of


class ParallelLlamaAttention(nn.Module):
    def __init__(
        self, config: PreTrainedConfig, family: Blueprint, parallel: TransformerConfig, layer: str
    ) -> None:
        super().__init__()
        sizes, names, group = sizes_of(config), family.names, parallel_state.get_tensor_model_parallel_group()
        q, kv = split_heads(sizes.heads, sizes.kv_heads, group.size())[group.rank()]
        self.family, self.heads, self.head_dim = family, (len(q), len(kv), len(kv)), sizes.head_dim
        q, kv = q * self.head_dim, kv * self.head_dim
        modules = [f"{layer}.{name}" for name in names.qkv]
        if len(modules) == 3:
            spans = list(zip(modules, (q, kv, kv), strict=True))
        else:
            spans = [(modules[0], span) for span in ([q * 3] if family.qkv_by_head else stacked(q, kv, kv))]
        hidden, out = config.hidden_size, f"{layer}.{names.attention_out}"
        self.qkv = ColumnLinear(parallel, hidden, spans, family.qkv_bias, family.transposed)
        self.out = RowLinear(parallel, out, q, hidden, family.attention_out_bias, family.transposed)
        self.qk_norms = nn.ModuleList(  # each rank applies them to its own heads
            RMSNorm(parallel, f"{layer}.{name}", self.head_dim, family.norm_eps, partial=group.size() > 1)
            for name in names.qk_norms
        )

    def forward(self, hidden: Tensor, pack: Pack, rotation: Rotation | None) -> Tensor:
        qkv = self.qkv(hidden)
        if self.family.qkv_by_head:
            query, key, value = qkv.view(len(qkv), -1, 3, self.head_dim).unbind(2)
        else:
            query, key, value = qkv.view(len(qkv), -1, self.head_dim).split(self.heads, 1)
        if self.qk_norms:
            query, key = self.qk_norms[0](query), self.qk_norms[1](key)
        query, key = _rotate(query, key, *rotation) if rotation else (query.contiguous(), key.contiguous())
        output = attend(query, key, value.contiguous(), pack, self.family.attention_scale, self.family.window)
        return self.out(output.reshape(len(qkv), 1, -1))


@fused
def _rotate(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    def rotate(heads: Tensor) -> Tensor:
        half = cos.shape[2]
        first, second, rest = heads.float().tensor_split((half, 2 * half), 2)
        return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], 2).to(heads.dtype)

    return rotate(query), rotate(key)
