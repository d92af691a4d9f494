"""Compiling small functions into single GPU kernels, once for all lengths."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import torch
from torch import Tensor, nn

# Variants of one function: a norm has several widths, in several roles, with and without gradients.
_MOST_VARIANTS = 64


def fused[Function: Callable](function: Function) -> Function:
    """On a GPU, compiled for any number of tokens: the first size of each tensor that is no parameter.

    All other sizes are fixed, since Inductor uses vector loads only for widths that it knows.
    """
    if not torch.cuda.is_available():
        return function
    limits = torch._dynamo.config
    limits.recompile_limit = max(limits.recompile_limit, _MOST_VARIANTS)
    # Torch 2.11 decides on that fusion by the number of rows, and would compile anew for a short micro-batch.
    compiled = torch.compile(function, dynamic=False, options={"triton.mix_order_reduction": False})

    @wraps(function)
    def call(*arguments: Any) -> Any:
        if len(arguments[0]) < 2:  # torch would compile these two sizes apart
            return function(*arguments)
        for each in arguments:
            if isinstance(each, Tensor) and not isinstance(each, nn.Parameter):
                torch._dynamo.maybe_mark_dynamic(each, 0)
        return compiled(*arguments)

    return call  # type: ignore[return-value]
