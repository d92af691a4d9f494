"""Divided layers that a transformers model calls as it called the whole ones.

The result of a collective is copied, since autograd would not let a model change it in place.
"""

from typing import Any

import torch
from megatron.core import tensor_parallel
from megatron.core.transformer import TransformerConfig
from torch import Tensor, nn

from models.automatic.cuts import Cut
from models.automatic.experts import divide_experts
from models.parallel.embedding import look_up
from models.parallel.layers import ColumnLinear, RowLinear, join_parts, new_parameter, own_part, replicated
from models.parallel.shards import describe
from models.parallel.spans import Span, stacked


def divide(layer: nn.Module, name: str, cut: Cut, parallel: TransformerConfig) -> nn.Module:
    if cut.along == "experts":
        return divide_experts(layer, name, parallel)
    if isinstance(layer, nn.Linear):
        return (Column if cut.along == "outputs" else Row)(layer, name, cut, parallel)
    if isinstance(layer, nn.Conv2d):
        return Convolution(layer, name, cut, parallel)
    assert isinstance(layer, nn.Embedding)
    span = own_part(layer.num_embeddings)
    layer.__class__ = _over_divided_table(type(layer))
    layer.weight = new_parameter(parallel, f"{name}.weight", span, layer.embedding_dim)
    vars(layer)["first_row"] = span.start
    return layer


class _PlainState(nn.Module):
    """megatron-core 0.21 puts a None into the state dict, on which `save_pretrained` fails."""

    get_extra_state, set_extra_state = nn.Module.get_extra_state, nn.Module.set_extra_state

    def _register_load_state_dict_pre_hook(self, *_: Any, **__: Any) -> None:
        """Megatron's hook would put that None back."""


class Column(_PlainState, ColumnLinear):
    def __init__(self, layer: nn.Linear, name: str, cut: Cut, parallel: TransformerConfig) -> None:
        spans = stacked(*map(own_part, cut.parts or [layer.out_features]))
        super().__init__(
            parallel, layer.in_features, [(name, span) for span in spans], layer.bias is not None
        )
        self.in_features, self.out_features = layer.in_features, layer.out_features
        self._joined = None if cut.paired else spans[0]

    def forward(self, hidden: Tensor) -> Tensor:
        output = super().forward(hidden.reshape(-1, 1, hidden.shape[-1]))
        output = join_parts(output, self._joined).clone() if self._joined else output
        return output.view(*hidden.shape[:-1], output.shape[-1])


class Row(_PlainState, RowLinear):
    def __init__(self, layer: nn.Linear, name: str, cut: Cut, parallel: TransformerConfig) -> None:
        span = own_part(layer.in_features)
        super().__init__(parallel, name, span, layer.out_features, layer.bias is not None)
        self.in_features, self.out_features = layer.in_features, layer.out_features
        self._taken = None if cut.paired else span

    def forward(self, hidden: Tensor) -> Tensor:
        hidden = _take(hidden, self._taken, -1) if self._taken else hidden
        output = super().forward(hidden.reshape(-1, 1, hidden.shape[-1])).clone()
        return output.view(*hidden.shape[:-1], output.shape[-1])


class Convolution(nn.Conv2d):
    """Divided by output channels, which are then gathered, or by input channels, whose results are summed."""

    def __init__(self, layer: nn.Conv2d, name: str, cut: Cut, parallel: TransformerConfig) -> None:
        names = (
            "in_channels",
            "out_channels",
            "kernel_size",
            "stride",
            "padding",
            "dilation",
            "padding_mode",
        )
        super().__init__(**{name: getattr(layer, name) for name in names}, device="meta")
        self._dim, shape = int(cut.along == "inputs"), list(layer.weight.shape)
        self._span = own_part(shape[self._dim])
        shape[self._dim] = len(self._span)
        outputs = replicated(layer.out_channels, partial=False) if self._dim else self._span
        self.weight = new_parameter(parallel, f"{name}.weight", outputs, *shape[1:])
        describe(self.weight, self._dim, [(f"{name}.weight", self._span)])
        self.bias = None if layer.bias is None else new_parameter(parallel, f"{name}.bias", outputs)

    def forward(self, images: Tensor) -> Tensor:  # (batch, channels, height, width)
        if self._dim == 0:
            part = super().forward(tensor_parallel.copy_to_tensor_model_parallel_region(images))
            return (
                join_parts(part.movedim(-3, -1), self._span)
                .movedim(-1, -3)
                .clone(memory_format=torch.contiguous_format)
            )
        part = self._conv_forward(_take(images, self._span, -3), self.weight, None)
        output = tensor_parallel.reduce_from_tensor_model_parallel_region(part.contiguous())
        return output.clone() if self.bias is None else output + self.bias[:, None, None]


class _DividedTable(nn.Embedding):
    first_row: int

    def forward(self, ids: Tensor) -> Tensor:
        torch._assert_async(
            ((ids >= 0) & (ids < self.num_embeddings)).all(), "an id lies outside the embedding"
        )
        return look_up(ids, self.weight, self.first_row, self.padding_idx).clone()


def _over_divided_table(kind: type) -> type:
    """The class with `_DividedTable` in place of `nn.Embedding`, so that OPT's offset still applies."""
    return _DividedTable if kind is nn.Embedding else type(kind.__name__, (kind, _DividedTable), {})


def _take(whole: Tensor, span: Span, dim: int) -> Tensor:
    return tensor_parallel.copy_to_tensor_model_parallel_region(whole).narrow(dim, span.start, len(span))
