"""Starts a command under bubblewrap, in namespaces of its own for users, files, processes and the network."""

import fcntl
import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO

from rlhf.sandbox import seccomp
from rlhf.sandbox.command import Command
from rlhf.sandbox.folder import NOBODY, is_root
from rlhf.sandbox.launch import HELD, CannotStart, Started, readable, variables, wait_until_held

_WORK, _TMP = Path("/sandbox"), Path("/tmp")
_ENDPOINT_PORT = 18080
_NS_GET_USERNS = 0xB701
_ISOLATION = ["--unshare-pid", "--unshare-ipc", "--unshare-uts", "--unshare-cgroup-try", "--new-session"]
_USER = ["--uid", NOBODY, "--gid", NOBODY, "--cap-drop", "ALL", "--hostname", "sandbox"]
_ETC = {
    "passwd": f"nobody:x:{NOBODY}:{NOBODY}::{_WORK}:/bin/sh\n",
    "group": f"nogroup:x:{NOBODY}:\n",
    "hosts": "127.0.0.1 localhost sandbox\n",
}


def start(command: Command, folder: Path) -> Started:
    if not (bwrap := shutil.which("bwrap")):
        raise CannotStart("bwrap is not on the PATH")
    listener, port = None, _ENDPOINT_PORT if command.has_endpoint else None
    if port and command.network:
        listener = socket.create_server(("127.0.0.1", 0))
        port = listener.getsockname()[1]
    files: list[IO[bytes]] = []

    def passed(content: bytes) -> int:
        files.append(file := tempfile.TemporaryFile(buffering=0))  # noqa: SIM115 (it ends with the process)
        file.write(content)
        file.seek(0)
        return file.fileno()

    info = passed(b"")
    options = [*_ISOLATION, *_USER, "--die-with-parent", "--info-fd", info]
    options += [
        "--seccomp",
        passed(seccomp.program(seccomp.ALWAYS)),
        *([] if command.network else ["--unshare-net"]),
    ]
    if is_root():
        os.setgroups([])
        files.append(_namespace_of_nobody())
    options += ["--userns", files[-1].fileno()] if is_root() else ["--unshare-user"]
    options += [word for option in _file_system(command, folder, passed) for word in option]
    for name, value in variables(command, _WORK, _TMP, port).items():
        options += ["--setenv", name, value]
    hidden = passed(b"".join(os.fsencode(str(word)) + b"\0" for word in options))  # from `ps`, inside and out
    process = subprocess.Popen(
        [bwrap, "--args", str(hidden), *HELD, *command.argv],
        bufsize=0,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        env={},
        pass_fds=[file.fileno() for file in files],
    )
    for pipe in filter(None, (process.stdin, process.stdout, process.stderr)):
        os.fchmod(pipe.fileno(), 0o666)  # or another user could not open /dev/stdin
    wait_until_held(process)
    if port and not listener:
        listener = _listener_in_network_of(json.loads(os.pread(info, 4096, 0))["child-pid"])
    return Started(process, listener, own_processes=2)


def _file_system(command: Command, folder: Path, passed: Callable[[bytes], int]) -> Iterator[tuple]:
    """Bubblewrap's options for what the command sees. It can write only where `folder.size` looks."""
    paths = readable(command)
    if command.root:
        ours = [_WORK, _TMP, Path("/proc"), Path("/dev"), Path("/sys")]
        yield from _image(command.root, Path("/"), [*ours, *paths])
    else:
        for name, text in _ETC.items():
            if Path("/etc", name) not in paths:
                yield "--file", passed(text.encode()), Path("/etc", name)
    yield "--proc", "/proc", "--dev", "/dev", "--bind", folder / "tmp", "/dev/shm"
    yield "--bind", folder / "work", _WORK, "--bind", folder / "tmp", _TMP, "--chdir", _WORK
    # The way to a mount must not lead through folders that an earlier command could replace with links.
    covers = {way for path in paths for way in path.parents if way.parent in (_WORK, _TMP)}
    yield from (("--tmpfs", cover) for cover in covers)
    yield from (("--ro-bind", path, path) for path in paths)
    python = Path(sys.executable)
    while python.is_symlink() and not command.root:  # it may lead through a folder such as ~/.local/bin
        python = Path(os.path.normpath(python.parent / python.readlink()))
        if not any(map(python.is_relative_to, paths)):
            yield "--symlink", python.resolve(), python
    yield from (("--remount-ro", place) for place in (*covers, "/dev", "/"))


def _image(root: Path, place: Path, taken: list[Path]) -> Iterator[tuple]:
    """The options that show an image's folder at `place`, with room left for the `taken` paths."""
    for source in sorted((root / place.relative_to("/")).iterdir()):
        if (target := place / source.name) in taken:
            continue
        if source.is_symlink():
            yield "--symlink", source.readlink(), target
        elif any(target in path.parents for path in taken):
            yield from _image(root, target, taken)
        else:
            yield "--ro-bind", source, target


def _namespace_of_nobody() -> IO[bytes]:
    """A new user namespace, in which bubblewrap can mount root's files and then run as the real `NOBODY`.

    Its own would leave the command root on this machine, whom `RLIMIT_NPROC` does not bind. Root is not 0 in
    this one, or bubblewrap would lose its capabilities on changing its user, before it has mounted anything.
    """
    ours, theirs = socket.socketpair()
    if not (child := os.fork()):
        try:
            ours.close()
            os.unshare(os.CLONE_NEWUSER)
            theirs.send(b".")
            theirs.recv(1)
        finally:
            os._exit(0)
    theirs.close()
    with ours:
        if not ours.recv(1):
            raise CannotStart("this machine forbids user namespaces")
        for name in "uid_map", "gid_map":
            Path(f"/proc/{child}/{name}").write_text(f"100000 0 1\n1 1 {NOBODY}\n")
        return Path(f"/proc/{child}/ns/user").open("rb")


def _listener_in_network_of(pid: int) -> socket.socket:
    """A socket that listens on that process's loopback. A child makes it, since joining cannot be undone."""
    ours, theirs = socket.socketpair()
    if not os.fork():
        try:
            network = os.open(f"/proc/{pid}/ns/net", os.O_RDONLY)
            os.setns(fcntl.ioctl(network, _NS_GET_USERNS))
            os.setns(network)
            listener = socket.create_server(("127.0.0.1", _ENDPOINT_PORT))
            socket.send_fds(theirs, [b"."], [listener.fileno()])
        except OSError as error:
            theirs.send(str(error).encode())
        finally:
            os._exit(0)
    theirs.close()
    message, descriptors, _, _ = socket.recv_fds(ours, 1000, 1)
    if not descriptors:
        raise CannotStart(f"cannot listen in its network: {message.decode()}")
    return socket.socket(fileno=descriptors[0])
