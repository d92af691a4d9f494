"""`reward.python`: an interpreter that has none of our dependencies, and another version if there is one."""

from pathlib import Path

import pytest

from models.errors import UserError

pytestmark = pytest.mark.slow

FUNCTIONS = """
import asyncio, importlib.util, sys
import rlhf
from models import OWN
assert not importlib.util.find_spec("pydantic")
faults = [rlhf.Outage("down")]
def verl(solution_str, extra_info):
    if faults: raise faults.pop()
    return {"score": int(solution_str[1:]) + OWN, "level": extra_info["level"], "minor": sys.version_info[1]}
async def trl(completions, level, trainer_state):
    if "w9" in completions: await asyncio.sleep(600)
    return [each * trainer_state.max_steps for each in level]
def openrlhf(queries, prompts, labels):
    return [1 / (query != "w6 w8") for query in queries]
"""


def test_each_form_runs_there_with_the_same_blame_and_built_ins_stay_here(clock, judge, listed, bare_python):
    Path("models.py").write_text("OWN = 100")
    names = [*(f"plugin.py:{name}" for name in ("verl", "trl", "openrlhf")), "exact_match"]
    rows = [{"prompt": "w6", "answer": "w7", "level": 2}]
    score = judge(FUNCTIONS, rows, fn=names, python=bare_python.path, timeout_s=0.5)
    scores = score("w7", "w8", "w9")
    parts = {name: listed(values) for name, values in scores.parts.items()}
    assert parts == {
        "verl": [107, 108, 109],
        "verl/level": [2] * 3,
        "verl/minor": [bare_python.minor] * 3,
        "trl": [100, 100, None],
        "openrlhf": [1, None, 1],
        "exact_match": [1, 0, 0],
    }
    assert scores.failed.tolist() == [False, True, True] and not scores.outages.any()
    assert "ZeroDivisionError" in scores.first_error


@pytest.mark.parametrize(
    ("python", "fn", "named"),
    [
        ("absent/python", "plugin.py:f", "reward.python: .*absent/python"),
        ("false", "plugin.py:f", r"reward.python: false .*3\.10"),
        (None, "plugin.py:f", "(?s)plugin.py.*No module named 'torch'"),
        (None, "gsm8k", "reward.python"),
    ],
)
def test_what_cannot_run_there_is_refused(judge, bare_python, python, fn, named):
    with pytest.raises(UserError, match=named):
        judge("import torch", fn=fn, python=python or bare_python.path)
