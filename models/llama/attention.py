"""Grouped-query attention, with rotary positions where the family has them."""

import torch
from megatron.core import parallel_state
from megatron.core.transformer import TransformerConfig
from torch import Tensor, nn
from transformers import PreTrainedConfig

from models.families.blueprint import Blueprint
from models.llama.rotary import Rotation, rotate
from models.llama.shared import KEYS_AND_VALUES, Shared
from models.parallel.attention import attend
from models.parallel.layers import ColumnLinear, RowLinear
from models.parallel.norms import NORMS, HeadsRMSNorm, rms_norm
from models.parallel.packing import Pack
from models.parallel.spans import split_heads, stacked
from models.sizes import sizes_of


class ParallelLlamaAttention(nn.Module):
    def __init__(
        self, config: PreTrainedConfig, family: Blueprint, parallel: TransformerConfig, index: int
    ) -> None:
        super().__init__()
        sizes, names = sizes_of(config, index), family.names
        group = parallel_state.get_tensor_model_parallel_group()
        layer, projections = f"{names.layers}.{index}", family.projections(index)
        q, kv = split_heads(sizes.heads, sizes.kv_heads, group.size())[group.rank()]
        per_query = 2 if family.gated_attention else 1
        self.family, self.head_dim = family, sizes.head_dim
        self.window = family.window if family.layer_type(index) == "sliding_attention" else None
        self.heads = (len(q) * per_query, len(kv), len(kv))[:projections]
        self.source = KEYS_AND_VALUES, family.kv_source(index)
        self.borrows, self.lends = projections == 1, index in family.kv_sources[index + 1 :]
        q, kv = q * self.head_dim, kv * self.head_dim
        modules = [f"{layer}.{name}" for name in names.qkv]
        if len(modules) == 3:
            spans = list(zip(modules, (q * per_query, kv, kv), strict=True))[:projections]
        else:
            spans = [(modules[0], span) for span in ([q * 3] if family.qkv_by_head else stacked(q, kv, kv))]
        hidden, out = config.hidden_size, f"{layer}.{names.attention_out}"
        self.qkv = ColumnLinear(parallel, hidden, spans, family.qkv_bias, family.transposed)
        self.out = RowLinear(parallel, out, q, hidden, family.attention_out_bias, family.transposed)
        self.qk_norms = nn.ModuleList(  # each rank applies them to its own heads
            HeadsRMSNorm(parallel, f"{layer}.{name}", span, family.norm_eps)
            if family.qk_norms_span_heads
            else NORMS[family.norm](
                parallel, f"{layer}.{name}", self.head_dim, family.norm_eps, group.size() > 1
            )
            for name, span in zip(names.qk_norms, (q, kv)[:projections], strict=False)
        )

    def forward(self, hidden: Tensor, pack: Pack, rotation: Rotation | None, shared: Shared) -> Tensor:
        family, qkv = self.family, self.qkv(hidden)
        if family.qkv_by_head:
            query, key, value = qkv.view(len(qkv), -1, 3, self.head_dim).unbind(2)
        else:
            query, *own = qkv.view(len(qkv), -1, self.head_dim).split(self.heads, 1)
            key, value = (own[0], own[-1]) if own else (query[:, :1],) * 2  # replaced by the borrowed ones
        if family.gated_attention:
            query, gate = query.unflatten(1, (-1, 2)).unbind(2)
        if self.qk_norms:
            query, key = self.qk_norms[0](query), key if self.borrows else self.qk_norms[1](key)
        if rotation:
            query, key = rotate(query, key, *rotation)
        if self.borrows:
            key, value = shared[self.source].chunk(2, 1)
        elif family.value_norm:
            value = rms_norm(value, None, family.norm_eps)
        if self.lends:
            shared[self.source] = torch.cat([key, value], 1)
        if family.query_growth:
            rate, length = family.query_growth
            query = query * (1 + rate * (pack.positions // length).log1p()).to(query.dtype)[:, None, None]
        output = attend(query, key, value, pack, family.attention_scale, self.window)
        if family.gated_attention:
            output = output * gate.sigmoid()
        return self.out(output.reshape(len(qkv), 1, -1))
