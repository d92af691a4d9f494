"""LoRA's factors for one parallel linear layer. One is sharded like the weight, and the other replicated."""

import zlib
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from megatron.core import tensor_parallel
from megatron.core.transformer import TransformerConfig
from torch import Tensor, nn

from models.files.adapters import Lora, lora_names, merge
from models.parallel.layers import replicated
from models.parallel.shards import Piece, describe, pieces_of


class LowRank(nn.Module):
    """Each Hugging Face tensor of a fused weight has factors of its own, as under PEFT."""

    def __init__(self, parallel: TransformerConfig, weight: Tensor, lora: Lora, by_column: bool) -> None:
        super().__init__()
        self.enabled, self._scale, self._by_column = True, lora.alpha / lora.rank, by_column
        self._scattered = scattered = parallel.sequence_parallel
        pieces = pieces_of(weight)
        self._names = list(dict.fromkeys(piece.name for piece in pieces))
        self._widths = [
            sum(len(piece.span) for piece in pieces if piece.name == name) for name in self._names
        ]
        self.a = nn.Parameter(weight.new_empty(lora.rank * len(self._names), weight.shape[1]))
        self.b = nn.Parameter(weight.new_zeros(len(weight), lora.rank))
        if by_column:
            describe(
                self.a, 0, [(lora_names(name)[0], replicated(lora.rank, scattered)) for name in self._names]
            )
            describe(self.b, 0, [(lora_names(piece.name)[1], piece.span) for piece in pieces])
        else:
            a, b = lora_names(pieces[0].name)
            describe(self.a, 1, [(a, pieces[0].span)])
            describe(self.b, 0, [(b, replicated(len(weight), scattered))])
        for piece in pieces_of(self.a):
            piece.in_parameter(self.a.detach()).copy_(
                _initial(piece.name, piece.shape, lora.seed)[piece.index]
            )
        vars(weight)["merge"] = self._merge

    def forward(self, hidden: Tensor, output: Tensor) -> Tensor:
        """The layer's `output` for `hidden`, adapted. Only vectors of the rank's size travel."""
        if not self.enabled:
            return output
        low = F.linear(hidden, self.a) * self._scale
        if not self._by_column:
            if self._scattered:
                return output + F.linear(
                    tensor_parallel.reduce_scatter_to_sequence_parallel_region(low), self.b
                )
            return output + F.linear(tensor_parallel.reduce_from_tensor_model_parallel_region(low), self.b)
        if self._scattered:
            low = tensor_parallel.gather_from_sequence_parallel_region(low)
        else:
            low = tensor_parallel.copy_to_tensor_model_parallel_region(low)
        factors = zip(low.chunk(len(self._names), -1), self.b.split(self._widths), strict=True)
        return output + torch.cat([F.linear(part, b) for part, b in factors], -1)

    def _merge(self, piece: Piece, frozen: Tensor) -> Tensor:
        a, b = self.a.detach(), self.b.detach()
        if self._by_column:
            a = a.chunk(len(self._names))[self._names.index(piece.name)]
            b = b.narrow(0, piece.offset, len(piece.span))
        return merge(frozen, a, b, self._scale, piece.transposed)


def _initial(name: str, shape: Sequence[int], seed: int) -> Tensor:
    """A whole factor A, as wide as PEFT draws it, and the same under any layout."""
    generator = torch.Generator().manual_seed(zlib.crc32(f"{seed} {name}".encode()))
    return (2 * torch.rand(shape, generator=generator) - 1) / shape[1] ** 0.5
