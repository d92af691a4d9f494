"""DeepSeek's multi-head latent attention, with keys and values expanded for each head."""

import copy

import torch
from megatron.core import tensor_parallel
from megatron.core.transformer import TransformerConfig
from torch import Tensor, nn
from transformers import PreTrainedConfig

from models.families.blueprint import Blueprint
from models.llama.indexer import Indexer, of_all_ranks
from models.llama.rotary import Rotation, pairs_apart, rotate
from models.llama.shared import SELECTION, Shared, is_sparse
from models.parallel.attention import attend
from models.parallel.layers import ColumnLinear, RowLinear, join_parts, own_part
from models.parallel.norms import RMSNorm
from models.parallel.packing import Pack

LATENT_EPS = 1e-6  # of the latents' norms, whatever the config says of the others


class ParallelLatentAttention(nn.Module):
    def __init__(
        self, config: PreTrainedConfig, family: Blueprint, parallel: TransformerConfig, index: int
    ) -> None:
        super().__init__()
        assert family.latent
        sizes = self.sizes = family.latent
        self.family, layer = family, f"{family.names.layers}.{index}"
        hidden, heads, name = config.hidden_size, own_part(config.num_attention_heads), f"{layer}.self_attn"
        joined = copy.copy(parallel)  # for the layers that read a latent, of which every rank has all tokens
        joined.sequence_parallel = False

        self.kv_part = own_part(sizes.keys + sizes.rotated)
        self.kv_down = ColumnLinear(parallel, hidden, [(f"{name}.kv_a_proj_with_mqa", self.kv_part)], False)
        self.kv_norm = RMSNorm(joined, f"{name}.kv_a_layernorm", sizes.keys, LATENT_EPS)
        keys_and_values = heads * (sizes.unrotated + sizes.value)
        self.kv_up = ColumnLinear(joined, sizes.keys, [(f"{name}.kv_b_proj", keys_and_values)], False)
        queries = heads * (sizes.unrotated + sizes.rotated)
        if sizes.queries:
            self.q_part = own_part(sizes.queries)
            self.q_down = ColumnLinear(parallel, hidden, [(f"{name}.q_a_proj", self.q_part)], False)
            self.q_norm = RMSNorm(joined, f"{name}.q_a_layernorm", sizes.queries, LATENT_EPS)
            self.q_up = ColumnLinear(joined, sizes.queries, [(f"{name}.q_b_proj", queries)], False)
        else:
            self.q_up = ColumnLinear(parallel, hidden, [(f"{name}.q_proj", queries)], False)
        self.out = RowLinear(parallel, f"{name}.o_proj", heads * sizes.value, hidden, False)
        self.source, self.indexer = (SELECTION, family.selection_source(index)), None
        if family.sparse and index in family.sparse.layers:
            self.indexer = Indexer(family, parallel, f"{name}.indexer", hidden)

    def forward(self, hidden: Tensor, pack: Pack, rotation: Rotation | None, shared: Shared) -> Tensor:
        sizes, width = self.sizes, self.sizes.unrotated + self.sizes.rotated
        query_latent = self.q_norm(join_parts(self.q_down(hidden), self.q_part)) if sizes.queries else hidden
        query = self.q_up(query_latent)
        query, query_pairs = query.view(len(query), -1, width).split([sizes.unrotated, sizes.rotated], 2)
        latent, key_pairs = join_parts(self.kv_down(hidden), self.kv_part).split(
            [sizes.keys, sizes.rotated], 2
        )
        keys_and_values = self.kv_up(self.kv_norm(latent)).view(*query.shape[:2], -1)
        key, value = keys_and_values.split([sizes.unrotated, sizes.value], 2)
        # All heads share the rotated part of the key, so its gradient is summed over the ranks.
        key_pairs = tensor_parallel.copy_to_tensor_model_parallel_region(key_pairs).expand_as(query_pairs)
        query, key = pairs_apart(query_pairs, query), pairs_apart(key_pairs, key)
        if rotation:
            query, key = rotate(query, key, *rotation)
        selected = None
        if is_sparse(self.family, pack):
            if self.indexer and self.source not in shared:  # as it is when the layer is computed again
                if not torch.is_grad_enabled():
                    shared.clear()  # no layer will ask for an earlier selection
                shared[self.source] = self.indexer(hidden, query_latent, pack, rotation)
            selected = of_all_ranks(shared[self.source])
        output = attend(query, key, value, pack, self.family.attention_scale, None, selected)
        return self.out(output.reshape(len(output), 1, -1))
