import shutil
import subprocess
import sys
from types import SimpleNamespace

import pytest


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
