"""What a layer leaves for later ones beside the hidden states, and its way to the next pipeline stage."""

from math import prod

import torch
from megatron.core import parallel_state
from megatron.core.transformer import TransformerConfig
from torch import Tensor
from transformers import PreTrainedConfig

from models.families.blueprint import Blueprint
from models.parallel.packing import Pack
from models.parallel.spans import split_heads
from models.parallel.sparse_attention import longest_path
from models.sizes import sizes_of

# By the kind, and the layer that made it or, for an input, the one that reads it.
type Shared = dict[tuple[str, int], Tensor]
KEYS_AND_VALUES, SELECTION, INPUT = "keys and values", "selection", "input"


def is_sparse(family: Blueprint, pack: Pack) -> bool:
    """Whether any token has more ancestors than it may see."""
    return family.sparse is not None and pack.segments.planned(longest_path) > family.sparse.selected


class Handover:
    """Megatron's schedules pass one tensor between stages, so all that crosses is laid end to end in it."""

    def __init__(
        self, config: PreTrainedConfig, family: Blueprint, parallel: TransformerConfig, layer: int
    ) -> None:
        """`layer` is the first of the later stage."""
        self._family, self._hidden_size = family, config.hidden_size
        group = parallel_state.get_tensor_model_parallel_group()
        later = range(layer, config.num_hidden_layers)
        self._tp, self._sp = group.size(), group.size() if parallel.sequence_parallel else 1
        self._inputs = later if family.layer_input_width else ()
        self._selections = sorted({x for x in map(family.selection_source, later) if x < layer})
        self._heads = {}
        for source in sorted({x for x in map(family.kv_source, later) if x < layer}):
            sizes = sizes_of(config, source)
            _, own = split_heads(sizes.heads, sizes.kv_heads, group.size())[group.rank()]
            self._heads[source] = 2 * len(own), sizes.head_dim

    def join(self, hidden: Tensor, shared: Shared, pack: Pack) -> Tensor:
        parts = [hidden, *(shared[key] for key in self._shapes(pack))]
        if len(parts) == 1:
            return hidden
        # A selection's integers travel as their bits.
        flat = [x.flatten() if x.is_floating_point() else x.flatten().view(hidden.dtype) for x in parts]
        return torch.cat(flat)[:, None, None]

    def split(self, joined: Tensor, pack: Pack) -> tuple[Tensor, Shared]:
        if not (shapes := self._shapes(pack)):
            return joined, {}
        sizes = [
            prod(x) * (4 // joined.itemsize if kind == SELECTION else 1) for (kind, _), x in shapes.items()
        ]
        hidden, *parts = joined.flatten().split([len(joined) - sum(sizes), *sizes])
        return hidden.view(-1, 1, self._hidden_size), {
            key: (part.detach().clone().view(torch.int32) if key[0] == SELECTION else part).view(shape)
            for (key, shape), part in zip(shapes.items(), parts, strict=True)
        }

    def _shapes(self, pack: Pack) -> dict[tuple[str, int], tuple[int, ...]]:
        family, tokens = self._family, len(pack.ids)
        shapes: dict[tuple[str, int], tuple[int, ...]] = {
            (INPUT, layer): (tokens // self._sp, 1, family.layer_input_width) for layer in self._inputs
        }
        shapes |= {(KEYS_AND_VALUES, source): (tokens, *heads) for source, heads in self._heads.items()}
        if family.sparse and is_sparse(family, pack):
            shapes |= {(SELECTION, x): (tokens // self._tp, family.sparse.selected) for x in self._selections}
        return shapes
