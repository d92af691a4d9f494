import shutil
import subprocess
import sys
from types import SimpleNamespace

import pytest

from rlhf.plugins import pool
from tests.rlhf.plugins import clock as plugins_clock


@pytest.fixture
def clock(tmp_path, monkeypatch):
    """The pool's time limits count only the time in `spend` and `hang` of `plugins/clock.py`."""
    (tmp_path / "clock").touch()
    monkeypatch.setenv(plugins_clock.VARIABLE, str(tmp_path / "clock"))
    monkeypatch.setattr(pool, "time", plugins_clock)


@pytest.fixture(scope="session")
def bare_python(tmp_path_factory):
    """A virtual environment without packages, of another version of Python if this machine has one."""
    folder = tmp_path_factory.mktemp("bare")
    others = [(minor, shutil.which(f"python3.{minor}")) for minor in (10, 13, 11)]
    for minor, python in [*others, (sys.version_info.minor, sys.executable)]:
        command = [python, "-m", "venv", "--without-pip", folder]
        if python and not subprocess.run(command, capture_output=True).returncode:
            return SimpleNamespace(path=str(folder / "bin/python"), minor=minor)
    pytest.fail("no Python can make a virtual environment")
