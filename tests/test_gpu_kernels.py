"""The attention kernels on a GPU, against a dense mask and transformers' loop: `make test-gpu`."""

import pytest
import torch

from models.kernels import delta_rule, flash, kda, recurrence
from models.kernels.blockwise import Blockwise
from models.kernels.varlen import Lengths
from models.parallel import tree_attention
from tests import dense
from tests.compile_kernels import CASES
from tests.ranks import on_ranks

pytestmark = pytest.mark.gpu

DEVICE = "cuda"


def attention_errors(kernel):
    """By case, or why the kernel cannot run here."""
    if kernel is flash.PackagedFlashAttention2 and (reason := kernel.unusable()):
        return reason
    tree_attention.attention_kernel, errors = lambda *_: kernel, {}
    capability, segments = torch.cuda.get_device_capability()[0], dense.random_forest(0, longest=400)
    for heads, widths, window in [*CASES, ((4, 2), (12, 12), 1)]:
        window = window and min(window, 150)
        if kernel is not flash.FlashAttention4 or kernel.covers(capability, *widths, window):
            case = (
                dense.with_images(segments) if widths == (128, 128) else segments,
                heads,
                widths,
                window,
                torch.bfloat16,
            )
            ours = dense.output_and_gradients(tree_attention.attend_to_ancestors, *case, DEVICE)
            expected = dense.output_and_gradients(dense.attention, *case)
            kept = (
                slice(None) if window != 1 else slice(None, None, 3)
            )  # queries and keys then get no gradient
            errors[widths, window] = max(dense.relative_errors(ours[kept], expected[kept]))
    return errors or "this card is not Hopper or Blackwell"


@pytest.mark.parametrize(
    "kernel", [flash.FlashAttention4, flash.FlashAttention2, flash.PackagedFlashAttention2, Blockwise]
)
def test_attention_over_trees_equals_a_dense_mask(kernel):
    (errors,) = on_ranks(1, {}, attention_errors, kernel, device=DEVICE)
    if isinstance(errors, str):
        pytest.skip(errors)
    assert {case: error for case, error in errors.items() if not error < 0.02} == {}


def recurrence_errors(kernels, device=DEVICE, dtype=torch.bfloat16, width=128):
    """Of fla's outputs, last states and gradients."""
    torch.manual_seed(0)
    lengths = Lengths.of([1, 30, 150], torch.device(device))
    counts = (4, 4, 4) if kernels is kda else (2, 2, 4)
    query, key, value = (torch.randn(181, heads, width, device=device).to(dtype) for heads in counts)
    decay, strength = torch.rand(2, 181, 4, device=device)
    decay = torch.rand(181, 4, width, device=device) if kernels is kda else decay
    inputs = query, key, value, -decay / 20, strength, torch.randn(3, 4, width, width, device=device)
    weights, results = [torch.randn_like(each) for each in (value, inputs[-1])], []
    for rule in kernels.in_fla, kernels.in_torch:
        *steps, states = own = [each.clone().requires_grad_() for each in inputs]
        outputs = rule(recurrence.Steps(*steps), lengths, states)
        results.append(
            [each.detach().float() for each in (*outputs, *torch.autograd.grad(outputs, own, weights))]
        )
    return dense.relative_errors(*results)


@pytest.mark.skipif(not recurrence.has_fla(), reason="it needs the extra `fla`")
@pytest.mark.parametrize("kernels", [delta_rule, kda], ids=["delta_rule", "kda"])
def test_fla_equals_the_loop_in_torch_from_given_states(kernels):
    assert max(on_ranks(1, {}, recurrence_errors, kernels, device=DEVICE)[0]) < 0.02
