"""The check that every layout test passes through finds what Gloo forgives and NCCL does not."""

import pytest
import torch
import torch.distributed as dist
from megatron.core import parallel_state

from tests import collectives
from tests.ranks import on_ranks

pytestmark = pytest.mark.slow

DEVICE = torch.device("cpu")  # which stands for the GPU


def ones(count=2, **options):
    return torch.ones(count, device=DEVICE, **options)


def refused_calls():
    short = dist.P2POp(dist.isend if dist.get_rank() else dist.irecv, ones().short(), 1 - dist.get_rank())
    dist.all_reduce(torch.tensor([3]).max() + 1)
    dist.broadcast(ones().cpu(), 0)
    dist.all_reduce(torch.tensor([3]).to(DEVICE) + torch.tensor(1))  # right
    dist.batch_isend_irecv([short])[0].wait()
    dist.all_reduce(ones(dtype=torch.int32), dist.ReduceOp.BOR)
    dist.all_reduce(ones(4)[::2])
    dist.all_reduce(ones(), group=dist.new_group([0, 1]))
    dist.all_reduce(torch.ones(1), group=dist.new_group([0, 1], backend="gloo"))  # right


def two_groups_in_two_orders():
    groups = [dist.group.WORLD, parallel_state.get_data_parallel_group()][:: 1 if dist.get_rank() else -1]
    for work in [dist.all_reduce(ones(), group=group, async_op=True) for group in groups]:
        work.wait()


def exchange(*batches):
    """Each batch is of (function, count, tag)."""
    peer = 1 - dist.get_rank()
    started = [
        dist.batch_isend_irecv([dist.P2POp(call, ones(count), peer, tag=tag) for call, count, tag in batch])
        for batch in batches
    ]
    for work in (work for works in started for work in works):
        work.wait()


def both_send_first():
    exchange([(dist.isend, 2, 0)], [(dist.irecv, 2, 0)])


def matched_by_tag():
    first = [(dist.isend, 2, 0), (dist.isend, 3, 1)]
    exchange(first if dist.get_rank() else [(dist.irecv, 3, 1), (dist.irecv, 2, 0)])


def test_what_nccl_refuses_is_named_with_its_line():
    with pytest.raises(collectives.Fault) as found:
        on_ranks(2, {}, refused_calls, check_devices=True)
    first = refused_calls.__code__.co_firstlineno + 1
    lines = {int(each.split(":")[1]) - first: each.split(": ")[1] for each in found.value.args[0]}
    assert lines == {
        1: "a tensor in host memory",
        2: "a tensor in host memory",
        4: "the types ['int16']",
        5: "an operation that NCCL lacks",
        6: "a tensor with gaps",
        7: "a communicator that was not made at the start",
    }


@pytest.mark.parametrize(
    ("planted", "kind"),
    [(two_groups_in_two_orders, "a hang"), (both_send_first, "a hang"), (matched_by_tag, "a mismatch")],
)
def test_an_order_that_only_gloo_survives_is_found(planted, kind):
    with pytest.raises(collectives.Fault, match=kind):
        on_ranks(2, {}, planted)
