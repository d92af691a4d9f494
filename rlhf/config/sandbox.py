"""The `sandbox.*` keys."""

import os
from pathlib import Path
from typing import Annotated, Self

from pydantic import Field, field_validator, model_validator

from models.settings import Settings
from rlhf.config.data import Name

LOCAL_BACKENDS = ("bubblewrap", "landlock")
_Variable = Annotated[str, Field(pattern=r"^[A-Za-z_]\w*$")]
_Value = Annotated[str, Field(pattern=r"^[^\x00]*$")]  # a null would begin another of bubblewrap's options


class SandboxSettings(Settings):
    backend: str = "auto"
    """What confines a model's code: `bubblewrap`, `landlock`, the URL of a SandboxFusion server, or `auto`
    for the first of the two local ones that works."""
    root: Name | None = None
    """The folder of an unpacked image, which commands see in place of this machine's programs and Python."""
    mounts: list[Name] = []
    """Files and folders that commands may read, each at its own path."""
    env: dict[_Variable, _Value] = {}
    """Environment variables for commands. They get none of the run's."""
    network: bool = False
    """Give commands this machine's whole network, loopback included."""
    timeout_s: float = Field(10, gt=0, le=86_400)
    """The limit for one command: the CPU time of its processes, plus the time in which all of them sleep.
    Waiting for a core does not count."""
    memory_mb: int = Field(1024, ge=16, le=999_999)
    """The most memory of a command's processes together."""
    max_processes: int = Field(64, ge=1, le=65_536)
    """The most processes and threads that a command has at once."""
    disk_mb: int = Field(256, ge=1, le=999_999)
    """The most that a sandbox's files may hold."""
    output_kb: int = Field(1024, ge=1, le=999_999)
    """The most that a command may write to standard output, and again to standard error."""
    concurrency: int | None = Field(None, ge=1, le=4096)
    """The most commands that each of the run's processes has running at once; by default one for each core
    and at least 4, or 64 on a server. Those of a sandbox with an endpoint do not count."""

    @property
    def is_remote(self) -> bool:
        return self.backend.startswith(("http://", "https://"))

    @field_validator("root", "mounts")
    @classmethod
    def _absolute(cls, paths: str | list[str] | None) -> str | list[str] | None:
        def absolute(path: str) -> str:
            return os.path.abspath(Path(path).expanduser())  # noqa: PTH100 (a link keeps its own name)

        return list(map(absolute, paths)) if isinstance(paths, list) else paths and absolute(paths)

    @model_validator(mode="after")
    def _possible(self) -> Self:
        if not self.is_remote and self.backend not in ("auto", *LOCAL_BACKENDS):
            raise ValueError("sandbox.backend must be auto, bubblewrap, landlock or a URL")
        if self.root and self.backend == "landlock":
            raise ValueError("sandbox.root needs sandbox.backend=bubblewrap")
        for name in ("root", "mounts", "network", "max_processes") if self.is_remote else ():
            if getattr(self, name) != type(self).model_fields[name].default:
                raise ValueError(f"sandbox.{name} is for a local back end; a server decides that itself")
        return self
