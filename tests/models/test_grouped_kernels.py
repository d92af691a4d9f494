"""The experts' Triton kernels: in Triton's interpreter, compiled for GPUs that are not there, and on one."""

import os
import subprocess
import sys
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch


def compare_with_a_loop(device, dtype, loads, outputs, inputs):
    """Outputs and both gradients, and the weights' again as it is added to a float32 buffer."""
    from models.parallel.grouped_kernels import GroupedMatmul

    draw = partial(torch.randn, generator=torch.Generator().manual_seed(0))
    shapes = (sum(loads), inputs), (len(loads), outputs, inputs), (sum(loads), outputs)
    rows, weights, gradient = (draw(shape).to(device, dtype) for shape in shapes)
    ends = torch.tensor(loads, device=device).cumsum(0, dtype=torch.int32)

    exact = [each.double().requires_grad_() for each in (rows, weights)]
    looped = torch.cat(
        [part @ weight.T for part, weight in zip(exact[0].split(loads), exact[1], strict=True)]
    )
    expected = [looped, *torch.autograd.grad(looped, exact, gradient.double())]

    ours = [each.requires_grad_() for each in (rows, weights)]
    products = GroupedMatmul.apply(*ours, ends, None)
    for found, right in zip(
        [products, *torch.autograd.grad(products, ours, gradient)], expected, strict=True
    ):
        torch.testing.assert_close(found.double(), right, rtol=torch.finfo(dtype).eps, atol=5e-4)

    main_grad = torch.ones(len(loads) * outputs, inputs, device=device)
    GroupedMatmul.apply(*ours, ends, main_grad).backward(gradient)
    torch.testing.assert_close(main_grad.double(), expected[2].flatten(0, 1) + 1, rtol=1e-5, atol=5e-4)
    assert weights.grad is None


def interpret():
    """The interpreter has no bfloat16. Float16 takes the same tiles."""
    # Experts without rows, of exactly one tile and of several; more than one band of tiles; odd widths.
    compare_with_a_loop("cpu", torch.float32, [0, 1, 64, 0, 130, 65, 3, 200, 0], 70, 37)
    compare_with_a_loop("cpu", torch.float32, [5], 3, 129)
    compare_with_a_loop("cpu", torch.float16, [129, 0, 128], 136, 200)


@pytest.mark.slow
def test_in_the_interpreter_the_kernels_equal_a_loop_over_the_experts():
    command = [sys.executable, "-c", "from tests.models.test_grouped_kernels import interpret; interpret()"]
    environment = os.environ | {"TRITON_INTERPRET": "1"}  # which Triton reads when it is imported
    subprocess.run(command, check=True, env=environment, cwd=Path(__file__).parents[2])


def compiled_for(capability, dtype, lengths):
    """What a forward and a backward pass through Qwen3-30B-A3B's experts would launch, for each length."""
    import triton
    from triton.backends.compiler import GPUTarget

    from models.parallel.grouped_kernels import GroupedMatmul

    card = SimpleNamespace(
        get_current_device=lambda: capability,
        get_current_stream=lambda _: 0,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
    )
    kernels, run = [], triton.JITFunction.run

    def only_compile(kernel, *arguments, **options):
        kernels.append(run(kernel, *arguments, **options | {"warmup": True}))

    with (
        patch.object(triton.runtime.driver, "_active", card),
        patch.object(triton.JITFunction, "run", only_compile),
    ):
        for length in lengths:
            rows, weights = (
                torch.empty(x, dtype=dtype, requires_grad=True) for x in [(length, 2048), (16, 1536, 2048)]
            )
            products = GroupedMatmul.apply(
                rows, weights, torch.empty(16, dtype=torch.int32), torch.empty(weights.shape)
            )
            products.backward(products)
    return kernels


@pytest.mark.slow
@pytest.mark.parametrize(("capability", "dtype"), [(80, torch.bfloat16), (90, torch.float32)], ids=str)
def test_the_kernels_compile_once_for_all_lengths(capability, dtype):
    kernels = compiled_for(capability, dtype, lengths=[17, 1024])
    assert len(kernels) == 6 and len({kernel.hash for kernel in kernels}) == 3
    for kernel in kernels:
        assert kernel.asm["cubin"] and kernel.metadata.shared <= 99 * 1024  # an L40S's
        assert "cp.async.cg" in kernel.asm["ptx"]  # loads are 16 bytes wide, and run ahead
        assert ("mma" in kernel.asm["ptx"]) == (dtype == torch.bfloat16)  # float32 is not cut to TF32


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_on_a_gpu_the_kernels_equal_a_loop_over_the_experts(dtype):
    compare_with_a_loop("cuda", dtype, [0, 1, 128, 0, 700, 129, 3, 300, 0], 384, 512)
    compare_with_a_loop("cuda", dtype, [5, 200, 1], 70, 37)
