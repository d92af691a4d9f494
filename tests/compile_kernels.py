"""Compiles FlashAttention 4 as the trainer calls it, without a GPU: `python -m tests.compile_kernels sm_90a`.

The other target is `sm_100a`. Each case takes about 10 s, so this is no part of `make test`.
"""

import os
import sys
import time
import types
from importlib.metadata import distribution

import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from models.kernels.flash import FlashAttention4
from models.kernels.varlen import Lengths

# The heads of queries and keys, the widths of keys and values, and the window.
CASES = [
    ((32, 8), (64, 64), None),
    ((28, 4), (128, 128), 4096),
    ((16, 16), (192, 128), None),
    ((16, 4), (256, 256), None),
    ((4, 1), (256, 256), 512),
]


def main(target, *chosen):
    os.environ.update(FLASH_ATTENTION_ARCH=target, CUTE_DSL_ARCH=target)
    package = sys.modules["vllm.vllm_flash_attn"] = types.ModuleType("vllm.vllm_flash_attn")
    package.__path__ = [str(distribution("vllm").locate_file("vllm/vllm_flash_attn"))]  # it loads the driver
    from vllm.vllm_flash_attn.cute import interface

    for (heads, kv_heads), (key, value), window in [CASES[int(index)] for index in chosen] or CASES:
        if not FlashAttention4.covers(int(target[3:-2]), key, value, window):
            continue
        kernel, start = FlashAttention4(key**-0.5, window), time.perf_counter()
        with FakeTensorMode(), torch.device("cuda"):
            for queries, keys in ((700, 300), (700, 900)), ((2,), (2,)):
                lengths = [Lengths(x, torch.empty(len(x) + 1, dtype=torch.int32)) for x in (queries, keys)]
                shapes = (sum(queries), heads, key), (sum(keys), kv_heads, key), (sum(keys), kv_heads, value)
                inputs = [torch.empty(shape, dtype=torch.bfloat16) for shape in shapes]
                before = compiled(interface)
                output, lse = kernel.forward(inputs, *lengths)
                grads = kernel.backward(inputs, *lengths, output, lse, torch.empty_like(output))
                assert [each.shape for each in grads] == list(shapes)
                assert compiled(interface) - before == (2 if len(queries) > 1 else 0), "once for all lengths"
        print(f"{target}: heads of {key} and {value}, window {window}: {time.perf_counter() - start:.0f} s")


def compiled(interface):
    return sum(
        len(each.compile_cache.cache) for each in (interface._flash_attn_fwd, interface._flash_attn_bwd)
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
