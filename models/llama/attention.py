"""Grouped-query attention, with rotary positions where the family has them."""

from megatron.core import parallel_state
from megatron.core.transformer import TransformerConfig
from torch import Tensor, nn
from transformers import PreTrainedConfig

from models.families.blueprint import Blueprint
from models.llama.rotary import Rotation, rotate
from models.parallel.attention import attend
from models.parallel.layers import ColumnLinear, RowLinear
from models.parallel.norms import NORMS, HeadsRMSNorm
from models.parallel.packing import Pack
from models.parallel.spans import split_heads, stacked
from models.sizes import sizes_of


class ParallelLlamaAttention(nn.Module):
    def __init__(
        self,
        config: PreTrainedConfig,
        family: Blueprint,
        parallel: TransformerConfig,
        layer: str,
        window: int | None,
    ) -> None:
        super().__init__()
        sizes, names, group = sizes_of(config), family.names, parallel_state.get_tensor_model_parallel_group()
        q, kv = split_heads(sizes.heads, sizes.kv_heads, group.size())[group.rank()]
        per_query = 2 if family.gated_attention else 1
        self.family, self.window, self.head_dim = family, window, sizes.head_dim
        self.heads = len(q) * per_query, len(kv), len(kv)
        q, kv = q * self.head_dim, kv * self.head_dim
        modules = [f"{layer}.{name}" for name in names.qkv]
        if len(modules) == 3:
            spans = list(zip(modules, (q * per_query, kv, kv), strict=True))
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
            for name, span in zip(names.qk_norms, (q, kv), strict=False)
        )

    def forward(self, hidden: Tensor, pack: Pack, rotation: Rotation | None) -> Tensor:
        family, qkv = self.family, self.qkv(hidden)
        if family.qkv_by_head:
            query, key, value = qkv.view(len(qkv), -1, 3, self.head_dim).unbind(2)
        else:
            query, key, value = qkv.view(len(qkv), -1, self.head_dim).split(self.heads, 1)
        if family.gated_attention:
            query, gate = query.unflatten(1, (-1, 2)).unbind(2)
        if self.qk_norms:
            query, key = self.qk_norms[0](query), self.qk_norms[1](key)
        if rotation:
            query, key = rotate(query, key, *rotation)
        if family.query_growth:
            rate, length = family.query_growth
            query = query * (1 + rate * (pack.positions // length).log1p()).to(query.dtype)[:, None, None]
        output = attend(query, key, value, pack, family.attention_scale, self.window)
        if family.gated_attention:
            output = output * gate.sigmoid()
        return self.out(output.reshape(len(qkv), 1, -1))
