"""A local sandbox's files, which lie in a temporary folder and belong to whoever its commands run as."""

import hashlib
import math
import os
import shutil
import stat
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

from rlhf.sandbox.command import parts_of

NOBODY = 65534
WRITABLE = ("work", "tmp")
_ENTRY_BYTES = 4096  # is added for each file and folder, which bounds their number
_NO_LINK = os.O_NOFOLLOW | os.O_NONBLOCK  # nor may a named pipe hold us up


@cache
def is_root() -> bool:
    """Whether commands must run as `NOBODY`. Root in a namespace with no other user is an ordinary user."""
    mapped = sum(map(int, Path("/proc/self/uid_map").read_text().split()[2::3]))
    return os.getuid() == 0 and mapped > NOBODY


def make() -> Path:
    folder = Path(tempfile.mkdtemp(prefix=f"{_prefix()}{os.getpid()}-")).resolve()
    for name in WRITABLE:
        (folder / name).mkdir()
        _hand_over(folder / name)
    return folder


def unlock(folder: Path) -> None:
    """Undo an earlier command's `chmod`, which would keep the next from starting."""
    for name in WRITABLE:
        (folder / name).chmod(0o755)


def read(folder: Path, name: str) -> bytes:
    """A regular file's content. No link is followed, since a command may point one at the user's files."""
    with _parent_of(folder, name, create=False) as (parent, last):
        descriptor = os.open(last, os.O_RDONLY | _NO_LINK, dir_fd=parent)
    if not stat.S_ISREG(os.fstat(descriptor).st_mode):
        os.close(descriptor)
        raise OSError(f"{name!r} in the sandbox is not a regular file")
    with os.fdopen(descriptor, "rb") as file:
        return file.read()


def write(folder: Path, name: str, content: bytes) -> None:
    with _parent_of(folder, name, create=True) as (parent, last):
        with suppress(FileNotFoundError):
            os.unlink(last, dir_fd=parent)
        descriptor = os.open(last, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o644, dir_fd=parent)
    with os.fdopen(descriptor, "wb") as file:
        _hand_over(descriptor)
        file.write(content)


def size(folder: Path) -> float:
    """The bytes that it holds. They are infinite if a part is locked, or too deep to be measured."""
    total, waiting = 0, [str(folder / name) for name in WRITABLE]
    while waiting:
        try:
            with os.scandir(waiting.pop()) as entries:
                for entry in entries:
                    with suppress(FileNotFoundError):
                        total += entry.stat(follow_symlinks=False).st_size + _ENTRY_BYTES
                        waiting += [entry.path] if entry.is_dir(follow_symlinks=False) else []
        except (FileNotFoundError, NotADirectoryError):
            continue
        except OSError:
            return math.inf
    return total


def remove(folder: Path) -> None:
    try:
        shutil.rmtree(folder)
    except (OSError, RecursionError):  # a command has locked a part, or nested folders by the thousand
        subprocess.run(["chmod", "-R", "u+rwx", folder], stderr=subprocess.DEVNULL)
        subprocess.run(["rm", "-rf", folder])


def remove_abandoned(ended: int | None = None) -> None:
    """Remove this user's folders whose process is gone, or is `ended`."""
    for folder in Path(tempfile.gettempdir()).glob(f"{_prefix()}*"):
        with suppress(FileNotFoundError, ValueError):
            owner, status = int(folder.name.split("-")[3]), folder.lstat()
            is_ours = stat.S_ISDIR(status.st_mode) and status.st_uid == os.getuid()
            if is_ours and (owner == ended or not Path(f"/proc/{owner}").exists()):
                remove(folder)


@cache
def _prefix() -> str:
    """It names the space of process ids, since machines and containers may share a temporary folder."""
    space = Path("/proc/sys/kernel/random/boot_id").read_text() + str(Path("/proc/self/ns/pid").readlink())
    return f"rlhf-sandbox-{hashlib.sha256(space.encode()).hexdigest()[:8]}-"


def _hand_over(file: Path | int) -> None:
    if is_root():
        os.chown(file, NOBODY, NOBODY)


@contextmanager
def _parent_of(folder: Path, name: str, create: bool) -> Iterator[tuple[int, str]]:
    """A descriptor of the folder that holds the file, and the file's name in it."""
    *folders, last = parts_of(name)
    descriptor = os.open(folder / "work", os.O_DIRECTORY | _NO_LINK)
    try:
        for part in folders:
            if create:
                with suppress(FileExistsError):
                    os.mkdir(part, 0o755, dir_fd=descriptor)
            outer, descriptor = descriptor, os.open(part, os.O_DIRECTORY | _NO_LINK, dir_fd=descriptor)
            os.close(outer)
            if create:
                _hand_over(descriptor)
        yield descriptor, last
    finally:
        os.close(descriptor)
