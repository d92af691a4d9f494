"""DeepSeek's sparse attention and its indexer on a CPU, in plain torch. vLLM 0.26 has them only for GPUs."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn

from models.errors import UserError
from workers.vllm_internals import (
    Attention,
    LayerNorm,
    MergedColumnParallelLinear,
    ReplicatedLinear,
    deepseek_v2,
    extract_layer_index,
    get_forward_context,
    get_rope,
)

_BLOCK = 128  # queries whose scores exist at once


def in_place_of_dense(config: Any) -> AbstractContextManager:
    """A model with an indexer that is built within this block gets our attention."""
    is_sparse = hasattr(config, "index_topk")
    return patch.object(deepseek_v2, "DeepseekV2Attention", SparseAttention) if is_sparse else nullcontext()


class SparseAttention(deepseek_v2.DeepseekV2Attention):
    """A token's row in the cache is its latent, its key's rotated part, and the indexer's key."""

    attn: Any

    def __init__(
        self, vllm_config: Any, config: Any, topk_indices_buffer: Tensor, prefix: str, **options: Any
    ) -> None:
        super().__init__(vllm_config, config, prefix=prefix, **options)
        if vllm_config.cache_config.cache_dtype != "auto":
            raise UserError("rollout.engine.kv_cache_dtype needs a GPU for a model with sparse attention")
        self.selected = topk_indices_buffer  # of all layers, since some take the selection of the one before
        layer = extract_layer_index(prefix)  # a prediction head's lies beyond the pattern
        selects = config.index_topk_pattern[layer : layer + 1] != "S"
        self.indexer = _Indexer(config, f"{prefix}.indexer") if selects else None
        self.widths = self.kv_lora_rank + self.qk_rope_head_dim, config.index_head_dim
        # This layer is never called. It has vLLM page a cache, in which a key and a value make one row.
        del vllm_config.compilation_config.static_forward_context[self.attn.layer_name]
        half, cache_config = -(-sum(self.widths) // 2), vllm_config.cache_config
        self.attn = Attention(1, half, self.scaling, cache_config=cache_config, prefix=f"{prefix}.attn")

    def forward(self, positions: Tensor, hidden: Tensor, _: Any) -> Tensor:
        if (metadata := get_forward_context().attn_metadata) is None:
            return hidden
        query_latent = self.q_a_layernorm(self.q_a_proj(hidden)[0])
        query = self.q_b_proj(query_latent)[0].view(len(hidden), self.num_local_heads, -1)
        query, query_pairs = query.tensor_split([self.qk_nope_head_dim], 2)
        latent, key_pairs = self.kv_a_proj_with_mqa(hidden)[0].tensor_split([self.kv_lora_rank], 1)
        query_pairs, key_pairs = self.rotary_emb(positions, query_pairs, key_pairs[:, None])
        row, index = [self.kv_a_layernorm(latent), key_pairs[:, 0]], None
        if self.indexer:
            *index, index_key = self.indexer(positions, hidden, query_latent)
            row.append(index_key)
        # With the keys' projection applied to the queries, all heads attend to the latents themselves.
        up = self.kv_b_proj.weight.unflatten(0, (self.num_local_heads, -1))
        to_key, to_value = up.tensor_split([self.qk_nope_head_dim], 1)
        query = torch.cat([torch.einsum("thd,hdl->thl", query, to_key), query_pairs], 2)
        attended = self._attend(query, torch.cat(row, 1), index, metadata[self.attn.layer_name])
        return self.o_proj(torch.einsum("thl,hvl->thv", attended, to_value).flatten(1))[0]

    def _attend(self, query: Tensor, new: Tensor, index: list[Tensor] | None, metadata: Any) -> Tensor:
        """Cache the `new` rows, and return each head's mean of the selected latents."""
        cache = self.attn.kv_cache[:, 0, :, : new.shape[1]]  # (blocks, block size, width)
        size, slots = cache.shape[1], metadata.slot_mapping[: metadata.num_actual_tokens]
        cache[slots // size, slots % size] = new[: len(slots)]
        output = query.new_zeros(*query.shape[:2], self.kv_lora_rank)
        starts = metadata.query_start_loc.tolist()
        for request, length in enumerate(metadata.seq_lens.tolist()):
            context = (
                cache[metadata.block_table[request, : -(-length // size)]].flatten(0, 1)[:length].float()
            )
            keys, index_keys = context.tensor_split([self.widths[0]], 1)
            count, end = min(length, self.selected.shape[1]), starts[request + 1]
            for rows in torch.arange(starts[request], end).split(_BLOCK):
                is_later = torch.arange(length) > (rows + length - end)[:, None]
                if index:
                    index_query, weights = (each[rows].float() for each in index)
                    ranks = torch.einsum("th,thk->tk", weights, (index_query @ index_keys.T).relu())
                    self.selected[rows, :count] = ranks.masked_fill(is_later, -torch.inf).topk(count)[1].int()
                unseen = torch.ones_like(is_later).scatter(1, self.selected[rows, :count].long(), False)
                scores = (query[rows].float() @ keys.T * self.scaling).masked_fill(
                    (unseen | is_later)[:, None], -torch.inf
                )
                output[rows] = (scores.softmax(2) @ keys[:, : self.kv_lora_rank]).to(output.dtype)
        return output


class _Indexer(nn.Module):
    """Its modules have the names that vLLM's loader looks for."""

    def __init__(self, config: Any, prefix: str) -> None:
        super().__init__()
        self.width, self.rotated, heads = config.index_head_dim, config.qk_rope_head_dim, config.index_n_heads
        self.wq_b = ReplicatedLinear(config.q_lora_rank, heads * self.width, False, prefix=f"{prefix}.wq_b")
        self.wk_weights_proj = MergedColumnParallelLinear(
            config.hidden_size,
            [self.width, heads],
            False,
            disable_tp=True,
            prefix=f"{prefix}.wk_weights_proj",
        )
        self.k_norm = LayerNorm(self.width, eps=1e-6)
        self.rotary_emb = get_rope(
            self.rotated,
            max_position=config.max_position_embeddings,
            rope_parameters=config.rope_parameters,
            is_neox_style=not config.indexer_rope_interleave,
        )

    def forward(self, positions: Tensor, hidden: Tensor, query_latent: Tensor) -> tuple[Tensor, ...]:
        """The queries, their heads' weights, and the one key that all heads share."""
        query = self.wq_b(query_latent)[0].view(len(hidden), -1, self.width)
        key, weights = self.wk_weights_proj(hidden)[0].tensor_split([self.width], 1)
        key, part = self.k_norm(key)[:, None], slice(self.rotated)
        query[..., part], key[..., part] = self.rotary_emb(positions, query[..., part], key[..., part])
        return query, weights, key[:, 0]
