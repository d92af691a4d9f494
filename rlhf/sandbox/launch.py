"""What the two local back ends share: what a command may read, its variables, and its held start."""

import os
import select
import socket
import sys
from pathlib import Path
from typing import Any, NamedTuple

from rlhf.sandbox.command import Command

_SYSTEM = [
    *(f"/{name}" for name in ("bin", "sbin", "lib", "lib32", "lib64")),
    # Not all of /usr: images keep the user's project in /usr/src.
    *(f"/usr/{name}" for name in ("bin", "sbin", "lib", "lib32", "lib64", "libexec", "include", "share")),
    *(f"/usr/local/{name}" for name in ("bin", "lib", "lib64", "include")),
    *(f"/etc/{name}" for name in ("alternatives", "ld.so.cache")),
]
_FOR_NETWORK = ["/etc/resolv.conf", "/etc/hosts", "/etc/nsswitch.conf", "/etc/ssl/certs", "/etc/pki/ca-trust"]
_PATH = "/usr/local/bin:/usr/bin:/bin:/usr/sbin:/sbin"
_START_S = 120
# The shell tells us that the sandbox stands, and waits for a line while we set the limits.
HELD = ["/bin/sh", "-c", 'echo; read _; exec "$@"', "sh"]


class CannotStart(Exception):
    """The sandbox could not be set up, which is no fault of the command."""


class Started(NamedTuple):
    process: Any  # with `pid`, `stdin`, `stdout` and `stderr`, as a `Popen`
    listener: socket.socket | None  # where the command's connections to its endpoint arrive
    own_processes: int  # those of the back end, among the command's


def readable(command: Command) -> list[Path]:
    """What the command sees of this machine, without paths that lie inside others."""
    prefixes = sys.prefix, sys.base_prefix, os.path.realpath(sys.base_prefix)
    python = [f"{prefix}/{name}" for prefix in prefixes for name in ("bin", "lib", "lib64", "pyvenv.cfg")]
    usual = [] if command.root else [*_SYSTEM, *python]
    paths = {Path(each) for each in usual + (_FOR_NETWORK if command.network else []) if Path(each).exists()}
    paths |= set(command.mounts)
    return sorted(path for path in paths if paths.isdisjoint(path.parents))


def variables(command: Command, work: Path, tmp: Path, port: int | None) -> dict[str, str]:
    """The command's environment. `port` is its endpoint's."""
    path = _PATH if command.root else f"{Path(sys.executable).parent}:{_PATH}"
    env = {"PATH": path, "HOME": str(work), "TMPDIR": str(tmp)}
    if port:
        for provider, url in (
            ("OPENAI", f"http://127.0.0.1:{port}/v1"),
            ("ANTHROPIC", f"http://127.0.0.1:{port}"),
        ):
            env |= {f"{provider}_BASE_URL": url, f"{provider}_API_BASE": url, f"{provider}_API_KEY": "unused"}
    return env | command.env


def wait_until_held(process: Any) -> None:
    """Wait for the line of `HELD`. Raises `CannotStart`, with what the back end has said, if none comes."""
    if not select.select([process.stdout], [], [], _START_S)[0]:
        raise CannotStart(f"it did not start within {_START_S} s")
    if not os.read(process.stdout.fileno(), 1):
        raise CannotStart(os.read(process.stderr.fileno(), 1000).decode(errors="replace").strip())
