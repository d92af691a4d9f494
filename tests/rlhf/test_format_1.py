"""Every release resumes a checkpoint of format 1. Never write the fixture anew: mend the reader.

`format_1/` holds a PPO task, its checkpoint after step 2, and the weights of an unbroken run after step 4.
"""

import shutil
from pathlib import Path

import pytest
from safetensors.torch import load_file

import rlhf
from tests.oracle import assert_close
from tests.runs import metrics

FIXTURE = Path(__file__).parent / "format_1"


@pytest.mark.slow
def test_it_resumes_as_if_it_had_never_stopped(cluster, tmp_path):
    task = shutil.copytree(FIXTURE, tmp_path / "task")
    overrides = (task / "overrides.txt").read_text().split()
    output = cluster.run("train", *overrides, "cluster.workers=1", "run.dir=run", "run.steps=4", cwd=task)
    assert "Resuming after step 2" in output
    assert [row["step"] for row in metrics(task / "run")] == [3, 4]
    expected = load_file(task / "after_step_4.safetensors")
    assert_close(load_file(task / "run" / "model" / "model.safetensors"), expected, 1e-5)


def test_it_exports(tmp_path):
    rlhf.export(FIXTURE / "run", tmp_path / "out")
    before, after = (load_file(each / "model.safetensors") for each in (FIXTURE / "model", tmp_path / "out"))
    assert before.keys() == after.keys()
    # Adam moves a weight by at most the rate, which was 0.00025 and then 0.0005.
    assert all(2e-4 < (after[name] - before[name]).abs().max() < 8e-4 for name in before)
