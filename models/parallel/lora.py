"""LoRA's factors for one parallel linear layer. One is sharded like the weight, and the other replicated."""

import zlib
from collections import Counter
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from megatron.core import tensor_parallel
from torch import Tensor, nn

from models.files.adapters import Lora, lora_names, merge
from models.parallel.grouped import GroupedLinear, grouped_linear, of_experts
from models.parallel.layers import ColumnLinear, RowLinear, replicated
from models.parallel.shards import Piece, describe, pieces_of
from models.parallel.spans import Span


class LowRank(nn.Module):
    """Each Hugging Face tensor of a fused weight has factors of its own, as under PEFT."""

    def __init__(self, layer: ColumnLinear | RowLinear | GroupedLinear, lora: Lora) -> None:
        super().__init__()
        self.enabled, self._rank, self._scale = True, lora.rank, lora.alpha / lora.rank
        self._by_column, self._scattered = not isinstance(layer, RowLinear), layer.config.sequence_parallel
        weight, pieces = layer.weight, pieces_of(layer.weight)
        self._widths: Counter[str] = Counter()
        for piece in pieces:
            self._widths[piece.name] += len(piece.span)
        self._places = {name: place for place, name in enumerate(self._widths)}
        self.a = nn.Parameter(weight.new_empty(lora.rank * len(self._widths), weight.shape[1]))
        self.b = nn.Parameter(weight.new_zeros(len(weight), lora.rank))
        if self._by_column:
            describe(self.a, 0, [(lora_names(name)[0], self._whole(lora.rank)) for name in self._widths])
            describe(self.b, 0, [(lora_names(piece.name)[1], piece.span) for piece in pieces])
        else:
            a, b = lora_names(pieces[0].name)
            describe(self.a, 1, [(a, pieces[0].span)])
            describe(self.b, 0, [(b, self._whole(len(weight)))])
        for piece in pieces_of(self.a):
            piece.in_parameter(self.a.detach()).copy_(
                _initial(piece.name, piece.shape, lora.seed)[piece.index]
            )
        vars(weight)["merge"] = self._merge

    def _whole(self, size: int) -> Span:
        return replicated(size, self._scattered)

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
        factors = zip(low.split(self._rank, -1), self.b.split([*self._widths.values()]), strict=True)
        return output + torch.cat([F.linear(part, b) for part, b in factors], -1)

    def _merge(self, piece: Piece, frozen: Tensor) -> Tensor:
        a, b = self.a.detach(), self.b.detach()
        if self._by_column:
            a = a.narrow(0, self._places[piece.name] * self._rank, self._rank)
            b = b.narrow(0, piece.offset, len(piece.span))
        return merge(frozen, a, b, self._scale, piece.transposed)


class GroupedLowRank(LowRank):
    """For experts, whose factors are whole on the rank that holds them."""

    def __init__(self, layer: GroupedLinear, lora: Lora) -> None:
        super().__init__(layer, lora)
        of_experts(self.a)
        of_experts(self.b)

    def _whole(self, size: int) -> Span:
        return Span(0, size, size)

    def forward(self, rows: Tensor, output: Tensor, ends: Tensor) -> Tensor:  # type: ignore[override]
        if not self.enabled:
            return output
        lows = (grouped_linear(rows, self.a.unflatten(0, (len(ends), -1)), ends) * self._scale).split(
            self._rank, 1
        )
        factors = zip(lows, self.b.unflatten(0, (len(ends), len(lows), -1)).unbind(1), strict=True)
        parts = [grouped_linear(low.contiguous(), b.contiguous(), ends) for low, b in factors]
        return output + torch.cat(parts, 1)


def _initial(name: str, shape: Sequence[int], seed: int) -> Tensor:
    """A whole factor A, as wide as PEFT draws it, and the same under any layout."""
    generator = torch.Generator().manual_seed(zlib.crc32(f"{seed} {name}".encode()))
    return (2 * torch.rand(shape, generator=generator) - 1) / shape[1] ** 0.5
