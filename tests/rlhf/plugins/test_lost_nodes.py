"""What the pool makes of a lost node, with local processes standing in for those on nodes."""

from pathlib import Path

import pytest

from rlhf.plugins import pool
from rlhf.plugins.placement import LocalProcess, Placement
from rlhf.plugins.runner import Failure, Source
from tests.rlhf.plugins.faulty import load
from workers.cluster.nodes import NodeLost

pytestmark = pytest.mark.slow


class OnALostNode(LocalProcess):
    def end(self):
        super().end()
        raise NodeLost("it does not answer")


class StandIn:
    def __init__(self, cluster, resources, output):
        self.start = lambda starter, *arguments: OnALostNode(*arguments, output)

    def close(self):
        pass


@pytest.mark.parametrize(
    ("one_loss_s", "is_done"), [(600, True), (0, False)], ids=["one node", "three nodes"]
)
def test_a_call_is_made_again_without_blame_until_it_has_lost_three_nodes(
    clock, tmp_path, monkeypatch, one_loss_s, is_done
):
    monkeypatch.setattr(pool, "Nodes", StandIn)
    monkeypatch.setattr(pool, "_ONE_LOSS_S", one_loss_s)
    faults = [tmp_path / name for name in ("a.silent", "b.dead", "c.dead")]
    for fault in faults:
        fault.touch()
    processes = pool.Pool([Source(load, 0.5, "")], 1, 1, None, placement=Placement(resources={"CPU": 1}))
    try:
        outcome = processes.submit(0, faults).result(60)
    finally:
        processes.close()
    assert outcome == "done" if is_done else isinstance(outcome, Failure) and outcome.outage
    assert not any(map(Path.exists, faults))
