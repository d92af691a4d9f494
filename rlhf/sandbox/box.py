"""`rlhf.Sandbox`, the run's settings for it, and the choice of a back end."""

import asyncio
import os
import sys
import tempfile
import threading
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractAsyncContextManager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self
from weakref import WeakKeyDictionary

from pydantic import ValidationError

from models.errors import UserError
from rlhf.config.sandbox import LOCAL_BACKENDS, SandboxSettings
from rlhf.plugins.outages import Outage
from rlhf.sandbox.command import Command, Result
from rlhf.sandbox.local import LocalSandbox, ServeOn

if TYPE_CHECKING:
    from rlhf.sandbox.fusion import FusionSandbox

MAX_COMMAND_BYTES = 120_000  # Linux takes no longer argument
# The same output on every machine and in every replay. Libraries would start a thread for each core.
_ENV = {"LANG": "C.UTF-8", "TZ": "UTC", "PYTHONHASHSEED": "0", "OMP_NUM_THREADS": "1"}
_CURES = {
    "bubblewrap": "Install it with `apt install bubblewrap` or `conda install -c conda-forge bubblewrap`. "
    "It needs Linux 5.14, and user namespaces",
    "landlock": "It needs Linux 6.12 with Landlock turned on, and `pip install sandlock`",
}

_working: dict[tuple, str] = {}
_probing = threading.Lock()
_turns: WeakKeyDictionary[asyncio.AbstractEventLoop, dict[int, asyncio.Semaphore]] = WeakKeyDictionary()


class Sandbox:
    """A place where commands run without the network, the user's files or variables, and within limits.

        async with rlhf.Sandbox(files={"main.py": "print(2 * int(input()))"}) as box:
            result = await box.run(["python", "main.py"], stdin="3\\n")  # result.stdout == "6\\n"

    Its files last until the block ends, and a command's processes until that command does. `options` are
    `sandbox.*` keys, which inside a run default to that run's. With an episode's `chat`, commands can reach
    its endpoint.
    """

    defaults = SandboxSettings()  # the run's, within one

    def __init__(
        self, files: Mapping[str, str | bytes] | None = None, chat: Any = None, **options: Any
    ) -> None:
        self.settings = _overridden(self.defaults, options)
        if chat and self.settings.is_remote:
            raise UserError("An agent inside a sandbox needs a local sandbox.backend to reach its endpoint")
        self._files, self._chat = dict(files or {}), chat
        self._open: LocalSandbox | FusionSandbox | None = None

    async def __aenter__(self) -> Self:
        backend = self.settings.backend
        if not self.settings.is_remote:
            backend = await asyncio.to_thread(working_backend, self.settings)
        self._open = _new_place(backend, self._chat and self._chat.serve_on)
        try:
            for name, content in self._files.items():
                await self.write(name, content)
        except BaseException:
            await self.__aexit__()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        place, self._open = self._place, None
        await asyncio.shield(asyncio.to_thread(place.close))

    async def run(
        self, command: Sequence[str] | str, stdin: str | bytes = "", timeout_s: float | None = None
    ) -> Result:
        """Run a program with its arguments, or a line for bash, in the folder that holds the files.

        Whatever the command does, there is a `Result`. Raises `Outage` if the sandbox itself fails.
        """
        argv = ["bash", "-c", command] if isinstance(command, str) else list(map(os.fspath, command))
        words = b" ".join(map(os.fsencode, argv))
        if not argv or b"\0" in words or len(words) > MAX_COMMAND_BYTES:
            raise ValueError(f"a command has 1 to {MAX_COMMAND_BYTES:,} bytes, and no null character")
        settings = _overridden(self.settings, {} if timeout_s is None else {"timeout_s": timeout_s})
        async with nullcontext() if self._chat else _turn(settings):
            return await self._place.run(_command(settings, argv, _encoded(stdin), bool(self._chat)))

    async def read(self, name: str) -> str:
        """A file's text. Raises `OSError` if it is missing, is not a regular file, or lies behind a link."""
        return (await self.read_bytes(name)).decode(errors="replace")

    async def read_bytes(self, name: str) -> bytes:
        return self._place.read(name)

    async def write(self, name: str, content: str | bytes) -> None:
        """Create or replace a file, and the folders on its way."""
        if len(data := _encoded(content)) > self.settings.disk_mb << 20:
            raise ValueError(f"{name} is larger than sandbox.disk_mb={self.settings.disk_mb}")
        self._place.write(name, data)

    def without_temporary_paths(self, text: str) -> str:
        """A command's output, with relative paths in place of those that differ each time."""
        folder = self._place.folder
        return text.replace(f"{folder}/work", ".").replace(str(folder), "..") if folder else text

    @property
    def _place(self) -> "LocalSandbox | FusionSandbox":
        if not self._open:
            raise UserError("A sandbox works only inside `async with rlhf.Sandbox() as box:`")
        return self._open


def working_backend(settings: SandboxSettings) -> str:
    """The first back end of `settings.backend` that runs a command. Raises `UserError` if none does."""
    key = settings.backend, settings.root, *settings.mounts
    with _probing:
        if key not in _working:
            _check_paths(settings)
            with ThreadPoolExecutor(1) as thread:  # the caller's may have an event loop
                _working[key] = thread.submit(asyncio.run, _first_that_works(settings)).result()
        return _working[key]


def require_program(program: str) -> None:
    """Raises `UserError` unless this interpreter starts in a local sandbox. Every sample would be blamed."""

    async def trial() -> Result:
        async with Sandbox(timeout_s=10) as box:
            return await box.run([program, "-c", ""])

    if Sandbox.defaults.is_remote:  # the controller has tried the server, which runs on Python itself
        return
    with ThreadPoolExecutor(1) as thread:
        result = thread.submit(asyncio.run, trial()).result()
    if result.exit_code:
        raise UserError(
            f"{program} does not start in the sandbox: {result.limit or result.stderr.strip()[-300:]}. "
            "See that sandbox.root, sandbox.mounts, sandbox.env and the limits give it what it needs"
        )


async def _first_that_works(settings: SandboxSettings) -> str:
    # With room for three processes, it also fails on a kernel that counts the user's others among them.
    few = settings.model_copy(update={"max_processes": 3, "timeout_s": 10})
    probe = _command(few, ["/bin/sh", "-c", "true | true"], b"", has_endpoint=False)
    faults: list[str] = []
    for backend in LOCAL_BACKENDS if settings.backend == "auto" else [settings.backend]:
        place = _new_place(backend, None)
        try:
            if not (result := await place.run(probe)).exit_code:
                if faults:
                    print(f"sandbox.backend=auto takes {backend}.", *faults, sep="\n", file=sys.stderr)
                return backend
            fault = f"{place}: a trial command ended with status {result.exit_code}: {result.stderr.strip()}"
        except Outage as outage:
            fault = str(outage)
        finally:
            place.close()
        faults.append(f"- {fault}. {_CURES.get(backend, 'Start the server first')}.")
    raise UserError(
        "\n".join(["sandbox.backend: no sandbox works here, and a model's code needs one.", *faults])
    )


def _new_place(backend: str, serve_on: ServeOn | None) -> "LocalSandbox | FusionSandbox":
    if backend in LOCAL_BACKENDS:
        return LocalSandbox(backend, serve_on)
    from rlhf.sandbox.fusion import FusionSandbox  # httpx would slow the start of every plugin's process

    return FusionSandbox(backend)


def _check_paths(settings: SandboxSettings) -> None:
    if settings.root and not Path(settings.root).is_dir():
        raise UserError(f"sandbox.root: {settings.root} is not a folder")
    for mount in map(Path, settings.mounts):
        if not mount.exists():
            raise UserError(f"sandbox.mounts: {mount} does not exist")
        if Path(tempfile.gettempdir()).resolve().is_relative_to(mount.resolve()):
            raise UserError(f"sandbox.mounts: {mount} holds the other sandboxes' files; mount a folder in it")


def _command(settings: SandboxSettings, argv: list[str], stdin: bytes, has_endpoint: bool) -> Command:
    return Command(
        argv=argv,
        stdin=stdin,
        env=_ENV | settings.env,
        timeout_s=settings.timeout_s,
        memory_bytes=settings.memory_mb << 20,
        max_processes=settings.max_processes,
        disk_bytes=settings.disk_mb << 20,
        output_bytes=settings.output_kb << 10,
        root=Path(settings.root) if settings.root else None,
        mounts=list(map(Path, settings.mounts)),
        network=settings.network,
        has_endpoint=has_endpoint,
    )


def _turn(settings: SandboxSettings) -> AbstractAsyncContextManager:
    """What a command holds while it runs, so that at most `sandbox.concurrency` do."""
    most = settings.concurrency or (64 if settings.is_remote else max(4, len(os.sched_getaffinity(0))))
    return _turns.setdefault(asyncio.get_running_loop(), {}).setdefault(most, asyncio.Semaphore(most))


def _overridden(settings: SandboxSettings, options: dict[str, Any]) -> SandboxSettings:
    try:
        return SandboxSettings(**dict(settings) | options) if options else settings
    except ValidationError as error:
        first = error.errors(include_input=False)[0]
        key = ".".join(map(str, ["sandbox", *first["loc"]]))
        raise UserError(f"rlhf.Sandbox: {key}: {first['msg']}") from None


def _encoded(content: str | bytes) -> bytes:
    return content.encode(errors="replace") if isinstance(content, str) else content
