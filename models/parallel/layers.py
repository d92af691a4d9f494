"""Megatron's linear layers with their shard descriptions.

Megatron divides a layer's width by the number of ranks. Each is told its own width times that
number, which lets the shards be uneven and leaves nothing padded.
"""

import torch
import torch.nn.functional as F
from megatron.core import parallel_state, tensor_parallel
from megatron.core.transformer import TransformerConfig
from torch import Tensor, nn

from models.files.weights import dtype_of
from models.parallel.accumulation import AccumulatingLinear
from models.parallel.shards import Spans, describe
from models.parallel.spans import Span, split


def own_part(whole: int) -> Span:
    group = parallel_state.get_tensor_model_parallel_group()
    return split(whole, group.size())[group.rank()]


def replicated(whole: int, partial: bool) -> Span:
    return Span(0, whole, whole, owner=parallel_state.get_tensor_model_parallel_rank() == 0, partial=partial)


def new_parameter(parallel: TransformerConfig, name: str, span: Span, *rest: int) -> nn.Parameter:
    return stacked_parameter(parallel, [(name, span)], *rest)


def stacked_parameter(parallel: TransformerConfig, spans: Spans, *rest: int) -> nn.Parameter:
    """These spans, one after another along the first dimension."""
    device = "cpu" if parallel.use_cpu_initialization else "cuda"
    rows, dtype = sum(len(span) for _, span in spans), dtype_of(spans[0][0], parallel.params_dtype)
    parameter = nn.Parameter(torch.empty(rows, *rest, dtype=dtype, device=device), dtype.is_floating_point)
    describe(parameter, 0, spans)
    return parameter


class ColumnLinear(AccumulatingLinear, tensor_parallel.ColumnParallelLinear):
    """Several projections of one input, fused. The input gradient's reduction overlaps the weight's GEMM."""

    def __init__(
        self, parallel: TransformerConfig, inputs: int, outputs: Spans, bias: bool, transposed: bool = False
    ) -> None:
        width = sum(len(span) for _, span in outputs) * parallel.tensor_model_parallel_size
        super().__init__(inputs, width, config=parallel, init_method=None, bias=bias)
        self.lora: nn.Module | None = None
        describe(self.weight, 0, [(f"{name}.weight", span) for name, span in outputs], transposed)
        if bias:
            describe(self.bias, 0, [(f"{name}.bias", span) for name, span in outputs])

    def forward(self, hidden: Tensor) -> Tensor:
        output, _ = super().forward(hidden)
        return output if self.lora is None else self.lora(hidden, output)


class RowLinear(AccumulatingLinear, tensor_parallel.RowParallelLinear):
    def __init__(
        self,
        parallel: TransformerConfig,
        name: str,
        inputs: Span,
        outputs: int,
        bias: bool,
        transposed: bool = False,
    ) -> None:
        super().__init__(
            len(inputs) * parallel.tensor_model_parallel_size,
            outputs,
            config=parallel,
            init_method=None,
            bias=False,
            input_is_parallel=True,
            skip_bias_add=False,
        )
        self.lora: nn.Module | None = None
        describe(self.weight, 1, [(f"{name}.weight", inputs)], transposed)
        if bias:  # Megatron's own would carry its sequence-parallel flag; ours is summed as a `partial` span
            self.bias = new_parameter(
                parallel, f"{name}.bias", replicated(outputs, parallel.sequence_parallel)
            )

    def forward(self, hidden: Tensor) -> Tensor:
        output, _ = super().forward(hidden)
        return output if self.lora is None else self.lora(hidden, output)


def join_parts(part: Tensor, span: Span) -> Tensor:
    """The whole last dimension from each rank's span of it, differentiably, however unevenly it is cut."""
    if span.whole % parallel_state.get_tensor_model_parallel_world_size() == 0:
        return tensor_parallel.gather_from_tensor_model_parallel_region(part)
    padded = F.pad(part, (span.start, span.whole - span.stop))
    return tensor_parallel.reduce_from_tensor_model_parallel_region(padded)
