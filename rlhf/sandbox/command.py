"""What a back end is asked to run, and what it answers."""

from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Literal

type Limit = Literal["time", "memory", "processes", "disk", "output"]

WALL_CLOCK_FACTOR = 20  # times `timeout_s`, after which a command is stopped however busy the machine is
KILLED = 137  # a shell's status for SIGKILL


@dataclass(frozen=True)
class Result:
    """How a command has ended. One that a signal ended has 128 plus its number as `exit_code`."""

    exit_code: int
    stdout: str
    stderr: str
    limit: Limit | None = None  # the one at which it was stopped

    @property
    def timed_out(self) -> bool:
        return self.limit == "time"

    @staticmethod
    def of(exit_code: int, stdout: bytes, stderr: bytes, limit: Limit | None, output_bytes: int) -> "Result":
        """The result is the same whether a command past a limit was stopped, or ended just before that."""
        if max(len(stdout), len(stderr)) > output_bytes:
            limit = "output"
        out, err = (each[:output_bytes].decode(errors="replace") for each in (stdout, stderr))
        return Result(KILLED if limit else exit_code if exit_code >= 0 else 128 - exit_code, out, err, limit)


@dataclass(frozen=True)
class Command:
    argv: list[str]
    stdin: bytes
    env: dict[str, str]
    timeout_s: float
    memory_bytes: int
    max_processes: int
    disk_bytes: int
    output_bytes: int
    root: Path | None
    mounts: list[Path]
    network: bool
    has_endpoint: bool


def parts_of(name: str) -> tuple[str, ...]:
    """The folders and the file in the name of a sandbox's file. Raises `ValueError` if it leads outside."""
    path = PurePosixPath(name)
    if path.is_absolute() or ".." in path.parts or not path.parts:
        raise ValueError(f"{name!r} is no file in the sandbox: give a relative path without `..`")
    return path.parts
