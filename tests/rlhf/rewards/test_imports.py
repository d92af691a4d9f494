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
def test_two_projects_with_the_same_names_get_their_own_modules(judge, project):
    files = PROJECTS[project]
    for folder, number in ("a", "1"), ("b", "2"):
        write({f"{folder}/{name}": text.replace("NUMBER", number) for name, text in files.items()})
    score = judge(fn=[f"{folder}/{list(files)[-1]}:f" for folder in "ab"])
    for _ in range(2):
        scores = score("w7", "w8")
        assert scores.first_error is None
        assert (scores.parts["f"].tolist(), scores.parts["f_2"].tolist()) == ([1, 1], [2, 2])


def test_a_sibling_that_only_the_other_file_has_is_not_borrowed(judge):
    source = "def f(solution_str):\n import helper\n return 1"
    write({"a/helper.py": "", "a/reward.py": source, "b/reward.py": source})
    scores = judge(fn=["a/reward.py:f", "b/reward.py:f"])("w7")
    assert scores.parts["f"].item() == 1
    assert "f_2: " in scores.first_error and "No module named 'helper'" in scores.first_error


def test_files_of_one_folder_share_a_sibling_and_its_state(judge):
    source = "from counter import calls\ndef f(solution_str): return next(calls)"
    write({"a/counter.py": "import itertools\ncalls = itertools.count()", "a/x.py": source, "a/y.py": source})
    assert judge(fn=["a/x.py:f", "a/y.py:f"])("w7", "w7").reward.sum() == 0 + 1 + 2 + 3
