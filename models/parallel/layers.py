"""Megatron's parallel layers with their shard descriptions, and the norm.

Megatron divides a layer's width by the number of ranks. Each is told its own width times that
number, which lets the shards be uneven and leaves nothing padded.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace

import torch
import torch.nn.functional as F
from megatron.core import parallel_state, tensor_parallel
from megatron.core.transformer import TransformerConfig
from torch import Tensor, nn

from models.parallel.shards import describe
from models.parallel.spans import Span, split


def fused[Function: Callable](function: Function) -> Function:
    """Compiled into few kernels on a GPU, for inputs of any length."""
    return torch.compile(function, dynamic=True) if torch.cuda.is_available() else function  # type: ignore[return-value]


def own_part(whole: int) -> Span:
    group = parallel_state.get_tensor_model_parallel_group()
    return split(whole, group.size())[group.rank()]


def replicated(whole: int, partial: bool) -> Span:
    return Span(0, whole, whole, owner=parallel_state.get_tensor_model_parallel_rank() == 0, partial=partial)


def new_parameter(parallel: TransformerConfig, name: str, span: Span, *rest: int) -> nn.Parameter:
    device = "cpu" if parallel.use_cpu_initialization else "cuda"
    parameter = nn.Parameter(torch.empty(len(span), *rest, dtype=parallel.params_dtype, device=device))
    describe(parameter, 0, {name: span})
    return parameter


def column_linear(
    parallel: TransformerConfig, inputs: int, outputs: Mapping[str, Span], bias: bool
) -> nn.Module:
    """Several projections of one input, fused. The input gradient's reduction overlaps the weight's GEMM."""
    width = sum(map(len, outputs.values())) * parallel.tensor_model_parallel_size
    layer = tensor_parallel.ColumnParallelLinear(inputs, width, config=parallel, init_method=None, bias=bias)
    for kind, parameter in layer.named_parameters():
        describe(parameter, 0, {f"{name}.{kind}": span for name, span in outputs.items()})
    return layer


def row_linear(parallel: TransformerConfig, name: str, inputs: Span, outputs: int, bias: bool) -> nn.Module:
    layer = tensor_parallel.RowParallelLinear(
        len(inputs) * parallel.tensor_model_parallel_size,
        outputs,
        config=parallel,
        init_method=None,
        bias=False,
        input_is_parallel=True,
        skip_bias_add=False,
    )
    describe(layer.weight, 1, {f"{name}.weight": inputs})
    if bias:  # Megatron's own would carry its sequence-parallel flag; see shards._sum_over_copies
        layer.bias = new_parameter(parallel, f"{name}.bias", replicated(outputs, parallel.sequence_parallel))
    return layer


class Embedding(tensor_parallel.VocabParallelEmbedding):
    def __init__(self, parallel: TransformerConfig, name: str, vocab_size: int, hidden_size: int) -> None:
        span = own_part(vocab_size)
        super().__init__(
            len(span) * parallel.tensor_model_parallel_size,
            hidden_size,
            config=parallel,
            init_method=None,
            reduce_scatter_embeddings=parallel.sequence_parallel,
        )
        self.vocab_start_index, self.vocab_end_index = span.start, span.stop
        describe(self.weight, 0, {name: span})

    def forward(self, ids: Tensor) -> Tensor:
        """From (tokens,) to (tokens / sp, 1, hidden). Megatron transposes only when it scatters."""
        return super().forward(ids[None] if self.reduce_scatter_embeddings else ids[:, None])


def tied_copy(parallel: TransformerConfig, name: str, vocab_size: int, hidden_size: int) -> nn.Parameter:
    """The last stage's copy of an embedding that the first stage owns."""
    return new_parameter(parallel, name, replace(own_part(vocab_size), owner=False), hidden_size)


class RMSNorm(nn.Module):
    def __init__(self, parallel: TransformerConfig, name: str, size: int, eps: float) -> None:
        super().__init__()
        self.weight = new_parameter(parallel, f"{name}.weight", replicated(size, parallel.sequence_parallel))
        self.eps = eps

    def forward(self, hidden: Tensor) -> Tensor:
        return _rms_norm(hidden, self.weight, self.eps)


@fused
def _rms_norm(hidden: Tensor, weight: Tensor, eps: float) -> Tensor:
    return F.rms_norm(hidden, weight.shape, weight, eps)
