"""Which kernel runs on which device. Each choice is printed once, which puts it in the worker's log."""

from functools import cache

import torch

from models.kernels import delta_rule, kda, recurrence
from models.kernels.blockwise import Blockwise
from models.kernels.flash import FlashAttention2, FlashAttention4, PackagedFlashAttention2
from models.kernels.recurrence import Rule
from models.kernels.sdpa import CpuAttention
from models.kernels.varlen import Kernel

_RULES = {"delta_rule": delta_rule, "kda": kda}


@cache
def attention_kernel(
    on_gpu: bool, dtype: torch.dtype, key: int, value: int, window: int | None
) -> type[Kernel]:
    """For heads of the widths `key` and `value`."""
    if not on_gpu:
        return CpuAttention
    kind: type[Kernel]
    if dtype == torch.float32 or max(key, value) > FlashAttention2.WIDEST:
        kind = Blockwise
    elif FlashAttention4.covers(torch.cuda.get_device_capability()[0], key, value, window):
        kind = FlashAttention4
    elif reason := PackagedFlashAttention2.unusable():
        kind = FlashAttention2
        print(f"The flash-attn package is not used: {reason}")
    else:
        kind = PackagedFlashAttention2
    print(f"Attention kernel: {kind.name} ({dtype}, heads of {key}, window {window})", flush=True)
    return kind


@cache
def recurrence_kernel(rule: str, on_gpu: bool, dtype: torch.dtype) -> Rule:
    """For `delta_rule` or `kda`."""
    kernels = _RULES[rule]
    if not on_gpu:
        return kernels.in_torch
    if dtype == torch.float32:  # which fla would multiply as TF32
        kernel, name = kernels.in_torch, "a loop in torch, for float32"
    elif recurrence.has_fla():
        kernel, name = kernels.in_fla, "fla-core"
    else:
        kernel, name = kernels.in_torch, "a slow loop in torch. Install the extra `fla` for a fast one"
    print(f"Linear attention kernel: {name}", flush=True)
    return kernel
