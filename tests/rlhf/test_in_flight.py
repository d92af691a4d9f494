"""Checkpoints of format 2 with samples in flight resume. Never write the fixture anew: mend the reader.

`format_2_in_flight/` holds two runs of the task in `format_1/` after step 2, with ended and unfinished
samples in their backlogs. Beside them are the weights at step 5, as the release that wrote them resumes them.
"""

import shutil
from pathlib import Path

import pytest
from safetensors.torch import load_file

from tests.oracle import assert_close

FIXTURE = Path(__file__).parent / "format_2_in_flight"


@pytest.mark.parametrize("name", ["responses", "agents"])
def test_it_resumes_to_the_releases_weights(cluster, tmp_path, name):
    shutil.copytree(FIXTURE.with_name("format_1"), tmp_path, dirs_exist_ok=True)
    shutil.copytree(FIXTURE, tmp_path, dirs_exist_ok=True)
    given = [*(FIXTURE / f"{name}.txt").read_text().split(), "cluster.workers=1", f"run.dir={name}"]
    assert "Resuming after step 2" in cluster.run("train", *given, "run.steps=5", cwd=tmp_path)
    expected = load_file(FIXTURE / f"{name}_after_step_5.safetensors")
    assert_close(load_file(tmp_path / name / "model" / "model.safetensors"), expected, 1e-5)
