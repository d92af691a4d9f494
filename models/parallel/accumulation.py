"""Adding a weight's gradient to Megatron's float32 buffer within the matmul that computes it."""

from types import SimpleNamespace
from typing import Any

import torch
from megatron.core.tensor_parallel import layers
from torch import Tensor


def accumulating(weight: Tensor) -> Tensor | None:
    """A view of the weight, whose user adds the gradient to its `main_grad` and returns none to autograd.

    There is none outside Megatron's DDP.
    """
    if not (hasattr(weight, "main_grad") and torch.is_grad_enabled()):
        return None
    view = _AlreadyAccumulated.apply(weight)
    view.main_grad = vars(weight)["main_grad"]
    return view


class _AlreadyAccumulated(torch.autograd.Function):
    """Megatron's hook, which starts the gradients' reduction, needs a gradient. This one takes no memory.

    Megatron's own stand-in is lost under gradient checkpointing, where backward sees a copy of the weight.
    """

    @staticmethod
    def forward(ctx: Any, weight: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.weight = weight
        return weight.view_as(weight)

    @staticmethod
    def backward(ctx: Any, _: None) -> Tensor | None:
        weight = ctx.weight
        if hasattr(weight, "is_tied"):  # its other use gives a real gradient, which the hook must add
            return None
        weight.grad_added_to_main_grad = True
        return torch._efficientzerotensor(weight.shape, dtype=weight.dtype, device=weight.device)


def accumulate(inputs: Tensor, output_grad: Tensor, main_grad: Tensor) -> None:
    """main_grad (outputs, inputs) += output_grad (tokens, outputs).T @ inputs (tokens, inputs)"""
    if inputs.dtype == main_grad.dtype:
        main_grad.addmm_(output_grad.T, inputs)
    elif inputs.is_cuda:
        torch.addmm(main_grad, output_grad.T, inputs, out_dtype=main_grad.dtype, out=main_grad)
    else:  # torch 2.11 has no such kernel for a CPU
        main_grad += output_grad.T @ inputs


class AccumulatingLinear:
    """Goes before one of Megatron's linear layers among a class's bases."""

    def _forward_impl(self, **arguments: Any) -> Tensor:
        if (view := accumulating(arguments["weight"])) is not None:
            arguments |= {"weight": view, "gradient_accumulation_fusion": True}
        return super()._forward_impl(**arguments)  # type: ignore[misc]


# megatron-core 0.21's linear layers call this kernel of Apex's, if they can import it.
layers.fused_weight_gradient_mlp_cuda = SimpleNamespace(wgrad_gemm_accum_fp32=accumulate)
