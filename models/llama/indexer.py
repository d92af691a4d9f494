"""The indexer of DeepSeek's sparse attention, which selects the keys that each token sees."""

import torch
import torch.nn.functional as F
from megatron.core import parallel_state, tensor_parallel
from megatron.core.transformer import TransformerConfig
from torch import Tensor, nn

from models.families.blueprint import Blueprint
from models.llama.rotary import Rotation, pairs_apart, rotate
from models.parallel.layers import new_parameter, replicated
from models.parallel.packing import Pack
from models.parallel.shards import constant
from models.parallel.sparse_attention import select

_KEY_EPS = 1e-6


class Indexer(nn.Module):
    """A selection has no gradient, so its weights stay as they are. Each rank selects for its own tokens."""

    def __init__(self, family: Blueprint, parallel: TransformerConfig, name: str, hidden: int) -> None:
        super().__init__()
        assert family.sparse and family.latent and family.latent.queries
        self.sizes = sizes = family.sparse
        self.rotated, self.is_scattered = family.latent.rotated, parallel.sequence_parallel

        def whole(tensor: str, rows: int, *rest: int) -> nn.Parameter:
            return constant(new_parameter(parallel, f"{name}.{tensor}", replicated(rows, False), *rest))

        self.query = whole("wq_b.weight", sizes.heads * sizes.width, family.latent.queries)
        self.key = whole("wk.weight", sizes.width, hidden)
        self.key_gain, self.key_bias = whole("k_norm.weight", sizes.width), whole("k_norm.bias", sizes.width)
        self.weights = whole("weights_proj.weight", sizes.heads, hidden)

    @torch.no_grad()
    def forward(self, hidden: Tensor, query_latent: Tensor, pack: Pack, rotation: Rotation) -> Tensor:
        """(tokens / cp / tp, selected). transformers' two scales are left out, as they change no order."""
        tp, cp = parallel_state.get_tensor_model_parallel_group(), parallel_state.get_context_parallel_group()
        latent, cos, sin = (each.chunk(tp.size())[tp.rank()] for each in (query_latent, *rotation))
        hidden = hidden if self.is_scattered else hidden.chunk(tp.size())[tp.rank()]
        query = F.linear(latent, self.query).view(len(latent), self.sizes.heads, -1)
        key = F.linear(hidden, self.key)
        key = F.layer_norm(key, key.shape[2:], self.key_gain, self.key_bias, _KEY_EPS)
        if self.sizes.rotates_pairs:
            query, key = (pairs_apart(*each.tensor_split([self.rotated], 2)) for each in (query, key))
        query, key = rotate(query, key, cos, sin)
        weights, first = (
            F.linear(hidden[:, 0], self.weights),
            (cp.rank() * tp.size() + tp.rank()) * len(query),
        )
        return select(query, weights, of_all_ranks(key[:, 0]), first, pack.segments, self.sizes.selected)


def of_all_ranks(own: Tensor) -> Tensor:
    """From (tokens / cp / tp, width) to (tokens, width)."""
    for group in (
        parallel_state.get_tensor_model_parallel_group(),
        parallel_state.get_context_parallel_group(),
    ):
        own = tensor_parallel.gather_from_sequence_parallel_region(own, group=group)
    return own
