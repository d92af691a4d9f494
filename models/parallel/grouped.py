"""One linear layer for each of a rank's experts, computed by a single grouped matmul."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from megatron.core.transformer import TransformerConfig
from torch import Tensor, nn

from models.parallel.accumulation import accumulating
from models.parallel.layers import stacked_parameter
from models.parallel.spans import Span

_ALIGNMENT = 16  # bytes, of each row that torch's kernel reads or writes


class GroupedLinear(nn.Module):
    def __init__(
        self,
        parallel: TransformerConfig,
        experts: Sequence[str],
        projections: Sequence[str],
        inputs: int,
        outputs: int,
    ) -> None:
        """Each expert's projections are fused, and each of those has so many `outputs`."""
        super().__init__()
        whole = Span(0, outputs, outputs)
        spans = [(f"{expert}.{name}.weight", whole) for expert in experts for name in projections]
        self.config, self.weight = parallel, of_experts(stacked_parameter(parallel, spans, inputs))
        self.lora: nn.Module | None = None

    def forward(self, rows: Tensor, ends: Tensor) -> Tensor:
        """`rows` are sorted by expert, and `ends` says where each expert's end."""
        weight: Tensor = self.weight
        main_grad = None
        if _needs_triton(rows) and (view := accumulating(weight)) is not None:
            weight, main_grad = view, vars(view)["main_grad"]
        output = grouped_linear(rows, weight.unflatten(0, (len(ends), -1)), ends, main_grad)
        return output if self.lora is None else self.lora(rows, output, ends)


def is_of_experts(parameter: Tensor) -> bool:
    """Whether `of_experts` has marked it."""
    return not getattr(parameter, "allreduce", True)


def of_experts(parameter: nn.Parameter) -> nn.Parameter:
    """Megatron then reduces its gradient over the ranks that hold the same experts."""
    vars(parameter)["allreduce"] = False
    return parameter


def grouped_linear(rows: Tensor, weights: Tensor, ends: Tensor, main_grad: Tensor | None = None) -> Tensor:
    """`weights` is (experts, outputs, inputs). Triton's kernel can add their gradient to a `main_grad`."""
    if _needs_triton(rows):
        from models.parallel.grouped_kernels import GroupedMatmul  # a CPU's torch comes without Triton

        return GroupedMatmul.apply(rows, weights, ends, main_grad)
    outputs, inputs = weights.shape[1:]
    more_outputs, more_inputs = (-size % (_ALIGNMENT // rows.element_size()) for size in (outputs, inputs))
    if not more_outputs and not more_inputs:
        return F.grouped_mm(rows, weights.mT, offs=ends)
    rows, weights = F.pad(rows, (0, more_inputs)), F.pad(weights, (0, more_inputs, 0, more_outputs))
    return F.grouped_mm(rows, weights.mT, offs=ends)[:, :outputs]


def _needs_triton(rows: Tensor) -> bool:
    """Torch 2.11 has a grouped kernel only for bfloat16 on Hopper and on Blackwell's data-centre cards.

    On other GPUs it waits for the host and loops over the experts. quack-kernels 0.6 has none before Hopper.
    """
    return rows.is_cuda and not (
        rows.dtype == torch.bfloat16 and torch.cuda.get_device_capability()[0] in (9, 10)
    )
