"""What was written against the first release still works, with the results that the release gave.

The release itself wrote `released/keys.jsonl` and `released/seen.json`. Never write them anew.
"""

import json
import shutil
from pathlib import Path

import pytest
from torch.utils._pytree import keystr, tree_leaves_with_path

from tests.rlhf.released.record_keys import COMMANDS, settings
from tests.tiny import read_jsonl

RELEASED = Path(__file__).parent / "released"
NEW_DEFAULTS = {"reward.on_failure": "lowest"}  # CHANGELOG.md says what a user must do about each
# Runs the program with those steps taken, which gives it the release's defaults back.
UPGRADED = f"""
import runpy, rlhf
load = rlhf.load_config
def upgraded(overrides, command="train", **options):
    steps = ["reward.on_failure=null"] if command in ("train", "eval") else []
    return load([*overrides, *steps], command=command, **options)
rlhf.load_config = upgraded
runpy.run_path("{RELEASED / "program.py"}", run_name="__main__")
"""


@pytest.mark.parametrize("command", COMMANDS)
def test_every_key_and_preset_means_what_it_meant(command):
    lines = [line[1:] for line in read_jsonl(RELEASED / "keys.jsonl") if line[0] == command]
    defaults = lines[0][1]
    for overrides, changed in lines:
        # A mapping's empty default gives way to its entries.
        filled = {key.rpartition(".")[0] for key in changed}
        expected = {key: value for key, value in (defaults | changed).items() if key not in filled}
        now = settings(command, overrides)
        typed = {each.partition("=")[0] for each in overrides}
        expected |= {key: NEW_DEFAULTS[key] for key in NEW_DEFAULTS.keys() & expected.keys() - typed}
        assert {key: now[key] for key in expected} == expected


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
