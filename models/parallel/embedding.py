"""The input of a model: vocabulary-parallel tokens, with positions and token types where it has them."""

from dataclasses import replace

import torch
import torch.nn.functional as F
from megatron.core import parallel_state, tensor_parallel
from megatron.core.transformer import TransformerConfig
from torch import Tensor, nn

from models.parallel.layers import new_parameter, own_part, replicated
from models.parallel.shards import describe


class Embedding(tensor_parallel.VocabParallelEmbedding):
    """The `add_` methods may be called at any time before training, also after the tokens were loaded."""

    def __init__(
        self,
        parallel: TransformerConfig,
        name: str,
        vocab_size: int,
        size: int,
        multiplier: float = 1.0,
        scale: float = 1.0,
    ) -> None:
        """`scale` applies to the table's rows, and `multiplier` to a prefix as well."""
        span = own_part(vocab_size)
        super().__init__(
            len(span) * parallel.tensor_model_parallel_size,
            size,
            config=parallel,
            init_method=None,
            reduce_scatter_embeddings=parallel.sequence_parallel,
        )
        self.vocab_start_index, self.vocab_end_index = span.start, span.stop
        describe(self.weight, 0, [(name, span)])
        self._parallel, self._multiplier, self._position_multiplier = parallel, multiplier, 1.0
        self._scale, self._sinusoidal = scale, False
        self.positions: nn.Parameter | None = None
        self.token_types: nn.Parameter | None = None

    def add_learned_positions(self, name: str, count: int, multiplier: float = 1.0) -> None:
        self.positions, self._position_multiplier = self._table(name, count), multiplier

    def add_sinusoidal_positions(self, multiplier: float = 1.0) -> None:
        self._sinusoidal, self._position_multiplier = True, multiplier

    def add_token_types(self, name: str, count: int) -> None:
        self.token_types = self._table(name, count)

    def _table(self, name: str, rows: int) -> nn.Parameter:
        """Zeros, so that a loaded model stays what it was."""
        span = replicated(rows, self._parallel.sequence_parallel)
        table = new_parameter(self._parallel, name, span, self.embedding_dim)
        table.detach().zero_()
        return table

    def rows(self, ids: Tensor) -> Tensor:
        """(tokens, hidden) on every rank, before the multiplier."""
        return self._scaled(look_up(ids, self.weight, self.vocab_start_index))

    def _scaled(self, rows: Tensor) -> Tensor:
        """The scale is rounded to the weights' precision, as in transformers and vLLM."""
        return rows if self._scale == 1 else rows * rows.new_full((), self._scale)

    def forward(
        self, ids: Tensor, positions: Tensor, types: Tensor | None = None, prefix: Tensor | None = None
    ) -> Tensor:
        """From (tokens,) each to (tokens / sp, 1, hidden). Without `types` every token has type 0.

        The rows of `prefix` take the place of the tokens at the first positions.
        """
        # Megatron's own forward assigns through boolean masks, whose sizes only the GPU knows.
        hidden = _own_rows(ids[:, None], self.weight, self.vocab_start_index)
        if self.reduce_scatter_embeddings:
            hidden = tensor_parallel.reduce_scatter_to_sequence_parallel_region(hidden)
        else:
            hidden = tensor_parallel.reduce_from_tensor_model_parallel_region(hidden)
        hidden, positions = self._scaled(hidden), self._own(positions)
        if prefix is not None:
            soft = F.embedding(positions.clamp(max=len(prefix) - 1), prefix)
            hidden = torch.where(positions[..., None] < len(prefix), soft, hidden)
        if self._multiplier != 1:
            hidden = hidden * self._multiplier
        if self.positions is not None:
            hidden = hidden.add(F.embedding(positions, self.positions), alpha=self._position_multiplier)
        if self._sinusoidal:
            waves = _sinusoids(positions, self.embedding_dim).to(hidden.dtype)
            hidden = hidden.add(waves, alpha=self._position_multiplier)
        if self.token_types is not None:
            types = torch.zeros_like(positions) if types is None else self._own(types)
            hidden = hidden + F.embedding(types, self.token_types)
        return hidden

    def _own(self, column: Tensor) -> Tensor:
        """(tokens / sp, 1)"""
        group = parallel_state.get_tensor_model_parallel_group()
        return (column.chunk(group.size())[group.rank()] if self.reduce_scatter_embeddings else column)[
            :, None
        ]


def look_up(ids: Tensor, part: Tensor, start: int, padding: int | None = None) -> Tensor:
    """Rows of a table whose `part` from `start` this rank holds. The `padding` row gets no gradient."""
    return tensor_parallel.reduce_from_tensor_model_parallel_region(_own_rows(ids, part, start, padding))


def _own_rows(ids: Tensor, part: Tensor, start: int, padding: int | None = None) -> Tensor:
    """Zeros for the ids whose rows other ranks hold."""
    if parallel_state.get_tensor_model_parallel_world_size() == 1:
        return F.embedding(ids, part, padding)
    inside = (ids - start).clamp(0, len(part) - 1)
    own_padding = padding - start if padding is not None and 0 <= padding - start < len(part) else None
    return F.embedding(inside, part, own_padding) * (inside == ids - start)[..., None]


def _sinusoids(positions: Tensor, size: int) -> Tensor:
    """Sines in the even columns and cosines in the odd."""
    angles = positions[..., None] * 10000 ** (torch.arange(0, size, 2, device=positions.device) / -size)
    return torch.stack([angles.sin(), angles.cos()], -1).flatten(-2)[..., :size]


def tied_copy(parallel: TransformerConfig, name: str, vocab_size: int, hidden_size: int) -> nn.Parameter:
    """The last stage's copy of an embedding that the first stage owns."""
    return new_parameter(parallel, name, replace(own_part(vocab_size), owner=False), hidden_size)
