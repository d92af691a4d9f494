"""Where a pool's processes run: under which interpreter, and on which machine."""

import hashlib
import os
import shutil
import signal
import socket
import subprocess
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

from models.errors import UserError
from rlhf.packages import ROOT
from workers.settings import ClusterSettings

_ENDING_S = 10
_REAPER = str(Path(__file__).with_name("reaper.py"))
# `-c` puts the working directory on the path, where a file of the user's could hide a module that we need.
_SERVE = (
    "import sys; sys.path[:] = [sys.argv[1], *filter(None, sys.path)]; "
    "from rlhf.plugins.runner import serve; serve(int(sys.argv[2]))"
)


@dataclass(frozen=True)
class Placement:
    section: str = ""  # `reward` or `agent`, whose keys these are
    python: str | None = None  # another interpreter than ours
    resources: Mapping[str, float] | None = None  # with these, Ray places each process on the `cluster`
    cluster: ClusterSettings = ClusterSettings()  # noqa: RUF009 (it is frozen)
    entries: Sequence[str] = ()  # the settings' values that may name the user's files
    debug: bool = False  # the processes share the controller's terminal

    def on(self, cluster: ClusterSettings | None, resources: Mapping[str, float] | None) -> "Placement":
        """The same on the cluster's nodes, if there are both a cluster and resources to ask it for."""
        return replace(self, cluster=cluster, resources=resources) if cluster and resources else self

    def digests(self) -> dict[str, str]:
        """The SHA-256 of each file that another node must have."""
        places = (entry.partition(":")[0] for entry in self.entries if self.resources)
        files = {place: Path(place).expanduser() for place in places}
        return {name: hashlib.sha256(x.read_bytes()).hexdigest() for name, x in files.items() if x.is_file()}


class LocalProcess:
    """A process on this machine that serves plugins on its `socket`. It runs under a reaper."""

    def __init__(self, section: str, python: str | None, output: int | None) -> None:
        """Without an `output` it shares our terminal, so that `breakpoint()` works."""
        interpreter = _interpreter(section, python) if python else sys.executable
        (self.socket, theirs), (self._lifeline, their_lifeline) = socket.socketpair(), socket.socketpair()
        with theirs, their_lifeline:
            reaper = [sys.executable, "-P", _REAPER, str(their_lifeline.fileno())]
            self._reaper = subprocess.Popen(
                [*reaper, interpreter, "-u", "-c", _SERVE, ROOT, str(theirs.fileno())],
                stdin=None if output is None else subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                pass_fds=[theirs.fileno(), their_lifeline.fileno()],
                process_group=None if output is None else 0,
            )

    def end(self) -> int:
        """End it, with all that it has started, and return its exit status."""
        with self._lifeline, suppress(OSError):  # it has been ended before
            self._lifeline.shutdown(socket.SHUT_RDWR)
        try:
            return self._reaper.wait(_ENDING_S)
        except subprocess.TimeoutExpired:
            with suppress(ProcessLookupError):  # on a terminal it has no group of its own
                os.killpg(self._reaper.pid, signal.SIGKILL)
            self._reaper.kill()
            return self._reaper.wait()


@cache
def _interpreter(section: str, python: str) -> str:
    """The program's path, with no link followed: a virtual environment's Python is a link."""
    if not (program := shutil.which(Path(python).expanduser() if "~" in python else python)):
        raise UserError(f"{section}.python: there is no program {python} on {socket.gethostname()}")
    check = [program, "-c", "import sys; sys.exit(sys.version_info < (3, 10))"]
    with suppress(OSError, subprocess.SubprocessError):
        subprocess.run(check, stdin=subprocess.DEVNULL, capture_output=True, timeout=60, check=True)
        return str(program)
    raise UserError(f"{section}.python: {python} must be Python 3.10 or later")
