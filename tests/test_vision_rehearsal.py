"""The GPU example with images at full size on the meta device, in a process of its own."""

import pickle
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = [pytest.mark.slow, pytest.mark.sweep]

WORKLOADS = ["3b-images", "3b-tower"]  # with the tower frozen, and trained


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    file = tmp_path_factory.mktemp("rehearsal") / "outcomes"
    command = [sys.executable, "-m", "tests.test_vision_rehearsal", file]
    subprocess.run(command, check=True, cwd=Path(__file__).parents[1])
    return pickle.loads(file.read_bytes())


@pytest.mark.parametrize("workload", WORKLOADS)
def test_a_gpu_would_refuse_nothing_and_hold_what_is_planned(workload, outcomes):
    outcome = outcomes[workload]
    assert outcome.findings == {}
    planned = {phase: size for phase, size in outcome.planned.items() if phase != "generate"}
    assert planned == pytest.approx({phase: outcome.costs[phase].peak for phase in planned}, rel=0.05)


def test_a_trained_tower_costs_two_forward_passes_and_a_backward_pass_for_each_image(outcomes):
    frozen, trained = (outcomes[workload].costs["train actor"].flops for workload in WORKLOADS)
    forward = 2 * 0.63e9 * 3072  # the parameters of its layers, and an image's patches
    assert trained - frozen == pytest.approx(2 * 4 * forward, rel=0.1)  # the micro-batch has two images


if __name__ == "__main__":
    from benchmarks.rehearsal.step import Rehearsal, Scene
    from benchmarks.rehearsal.workloads import REHEARSED

    rehearsal = Rehearsal()
    played = {name: rehearsal.play(Scene(REHEARSED[name], fullest=1)) for name in WORKLOADS}
    Path(sys.argv[1]).write_bytes(pickle.dumps(played))
