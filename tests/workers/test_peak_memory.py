"""The peak memory of a CPU worker: that of attention over long sequences, and the one that is logged."""

import ctypes
import resource

import psutil
import pytest
import torch

from tests.ranks import on_ranks
from workers.colocation import Colocation

pytestmark = pytest.mark.slow

MIB, TOKENS = 2**20, 20_000
M_MMAP_THRESHOLD = -3


def attention_peak(prompt, responses, window, heads=2, kv_heads=1, head_dim=16):
    """The bytes by which a forward and a backward pass raise the process's peak."""
    from models.parallel.attention import attend
    from models.parallel.packing import pack

    packed = pack([torch.zeros(prompt)], list(map(torch.zeros, responses)), [0] * len(responses))
    inputs = [torch.randn(len(packed.ids), each, head_dim) for each in (heads, kv_heads, kv_heads)]
    before = psutil.Process().memory_info().rss
    attend(*(each.requires_grad_() for each in inputs), packed, None, window).sum().backward()
    assert all(each.grad.isfinite().all() and each.grad.any() for each in inputs)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 - before


def peak_of_live_tensors(prompt, responses, window):
    """Without the libraries' code, which a first pass maps, and without freed blocks that glibc keeps.

    How many of those it keeps depends on the heap of the server that this rank was forked from.
    """
    assert ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 64 * 1024)
    attention_peak(300, [2, 2, 2, 300], window and 100)
    return attention_peak(prompt, responses, window)


@pytest.mark.parametrize(
    ("prompt", "responses", "window"),
    [
        (1, [TOKENS - 1], None),
        (TOKENS // 2, [TOKENS // 2 - 1, 1], None),
        (1, [TOKENS - 1], 4096),
        (TOKENS // 2, [2] * 200, None),  # a copy of the prompt's keys and values for each would take 244 MiB
    ],
    ids=["causal", "shared-prompt", "window", "many-responses"],
)
def test_attention_holds_nothing_for_each_pair_of_tokens(prompt, responses, window):
    (peak,) = on_ranks(1, {}, peak_of_live_tensors, prompt, responses, window)
    # The smallest mask of these, one byte for each of a response's queries and keys, would take 190 MiB.
    assert 0 < peak < 96 * MIB


def logged_and_resident_gib():
    """Of a step that holds 256 MiB for a moment, and of the next, which does not."""
    colocation, process = Colocation(offload_idle=False), psutil.Process()
    passing = torch.ones(256 * MIB, dtype=torch.uint8)
    resident = [process.memory_info().rss]
    del passing
    resident.append(process.memory_info().rss)
    return [colocation.usage()["peak_memory_gib"] for _ in resident], [size / 2**30 for size in resident]


def test_the_logged_peak_is_the_most_that_the_step_held_at_any_moment():
    ((logged, resident),) = on_ranks(1, {}, logged_and_resident_gib)
    assert resident[0] - resident[1] == pytest.approx(0.25, abs=0.01)
    assert logged == pytest.approx(resident, abs=0.01)
