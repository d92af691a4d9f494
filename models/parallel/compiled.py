"""Compiling small functions into single GPU kernels, once for all lengths."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import torch
from torch import Tensor, nn

# Variants of one function: a norm has several widths, in several roles, with and without gradients.
_MOST_VARIANTS = 64
# Inductor tunes a kernel for the first length that it sees, and caches the choice. It is told of at least
# so many rows. With more, the logits of a large vocabulary would seem to need 64-bit indices.
USUAL_ROWS = 4096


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
        tensors = [x for x in arguments if isinstance(x, Tensor) and not isinstance(x, nn.Parameter)]
        lengths = {len(each) for each in tensors} - {1}  # if there are several, one hint would not fit all
        is_short = len(lengths) == 1 and max(lengths) < USUAL_ROWS
        for each in tensors:
            torch._dynamo.maybe_mark_dynamic(each, 0)
            # Only `mark_dynamic` takes a hint, and that refuses a size that turns out to be fixed.
            vars(each)["_dynamo_hint_overrides"] = {0: USUAL_ROWS} if is_short and len(each) > 1 else {}
        return compiled(*arguments)

    return call  # type: ignore[return-value]
