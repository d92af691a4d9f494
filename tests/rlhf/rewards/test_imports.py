"""A reward file imports what lies beside it, whatever other reward files have imported."""

from pathlib import Path

import pytest

RETURNS = "\ndef f(solution_str): return VALUE"


def write(files):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)


# The files of one project, whose reward is the last of them and returns NUMBER.
PROJECTS = {
    "a sibling": {"helper.py": "VALUE = NUMBER", "reward.py": "from helper import VALUE" + RETURNS},
    "a sibling, in the call": {
        "helper.py": "VALUE = NUMBER",
        "reward.py": "async def f(solution_str):\n import helper\n return helper.VALUE",
    },
    "a folder without __init__": {
        "lib/helper.py": "VALUE = NUMBER",
        "reward.py": "from lib.helper import VALUE" + RETURNS,
    },
    "a folder that it puts on the path": {
        "lib/helper.py": "VALUE = NUMBER",
        "lib/late.py": "from helper import VALUE",
        "reward.py": "import os, sys\nsys.path.append(os.path.dirname(__file__) + '/lib')\nimport helper\n"
        "def f(solution_str):\n import late\n return (helper.VALUE + late.VALUE) / 2",
    },
    "a package": {
        "pack/__init__.py": "",
        "pack/helper.py": "VALUE = NUMBER",
        "pack/reward.py": "from .helper import VALUE" + RETURNS,
    },
    "a package without __init__": {
        "my-pack/helper.py": "VALUE = NUMBER",
        "my-pack/reward.py": "def f(solution_str):\n from . import helper\n return helper.VALUE",
    },
    "two levels up, and by its full name": {
        "pack/__init__.py": "",
        "pack/helper.py": "VALUE = NUMBER",
        "pack/other.py": "from pack.helper import VALUE",
        "pack/inner/__init__.py": "",
        "pack/inner/reward.py": "from ..other import VALUE" + RETURNS,
    },
    "only by its full name": {
        "pack/__init__.py": "",
        "pack/helper.py": "VALUE = NUMBER",
        "pack/reward.py": "from pack.helper import VALUE" + RETURNS,
    },
    "the package itself": {
        "pack/helper.py": "VALUE = NUMBER",
        "pack/__init__.py": "from .helper import VALUE" + RETURNS,
    },
    "a package named like one of ours": {
        "models/__init__.py": "",
        "models/helper.py": "VALUE = NUMBER",
        "models/reward.py": "from .helper import VALUE" + RETURNS,
    },
}


@pytest.mark.parametrize("project", PROJECTS)
def test_a_reward_file_imports_its_projects_modules(judge, project):
    files = PROJECTS[project]
    write({f"a/{name}": text.replace("NUMBER", "5") for name, text in files.items()})
    scores = judge(fn=f"a/{list(files)[-1]}:f")("w7", "w8")
    assert (scores.reward.tolist(), scores.first_error) == ([5, 5], None)


def test_each_folder_has_its_own_siblings_and_borrows_none(judge):
    source = "def f(solution_str):\n import helper\n return helper.VALUE"
    write({f"{folder}/reward.py": source for folder in "abc"})
    write({"a/helper.py": "VALUE = 1", "b/helper.py": "VALUE = 2"})
    scores = judge(fn=[f"{folder}/reward.py:f" for folder in "abc"])("w7")
    assert (scores.parts["f"].item(), scores.parts["f_2"].item()) == (1, 2)
    assert "f_3: " in scores.first_error and "ModuleNotFoundError" in scores.first_error


def test_files_of_one_folder_share_a_sibling_and_its_state(judge):
    source = "from counter import calls\ndef f(solution_str): return next(calls)"
    write({"a/counter.py": "import itertools\ncalls = itertools.count()", "a/x.py": source, "a/y.py": source})
    assert judge(fn=["a/x.py:f", "a/y.py:f"])("w7", "w7").reward.sum() == 0 + 1 + 2 + 3
