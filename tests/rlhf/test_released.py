"""What was written against the first release still works, with the results that the release gave.

The release itself wrote `released/seen.json`. Never write it anew.
"""

import json
import shutil
from pathlib import Path

import pytest
from torch.utils._pytree import keystr, tree_leaves_with_path

RELEASED = Path(__file__).parent / "released"
# Runs the program with the steps of CHANGELOG.md taken, which gives it the release's defaults back.
UPGRADED = f"""
import runpy, rlhf
load = rlhf.load_config
def upgraded(overrides, command="train", **options):
    steps = ["reward.on_failure=null"] if command in ("train", "eval") else []
    return load([*overrides, *steps], command=command, **options)
rlhf.load_config = upgraded
runpy.run_path("{RELEASED / "program.py"}", run_name="__main__")
"""


@pytest.mark.slow
def test_a_program_sees_what_it_saw(cluster, tmp_path):
    task = shutil.copytree(RELEASED.with_name("format_1"), tmp_path / "task")
    (tmp_path / "upgraded.py").write_text(UPGRADED)
    cluster.run(script=tmp_path / "upgraded.py", cwd=task)
    now, then = (
        {keystr(path): value for path, value in tree_leaves_with_path(json.loads(file.read_text()))}
        for file in (task / "seen.json", RELEASED / "seen.json")
    )
    close = {
        name: pytest.approx(value, rel=1e-4, abs=1e-5, nan_ok=True)  # one reward fails
        for name, value in then.items()
        if isinstance(value, float)
    }
    assert now == then | close
