"""Starts a command under Landlock and seccomp, through `sandlock`. It needs no namespaces."""

import ctypes
import os
import socket
import struct
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import sandlock

from rlhf.sandbox import seccomp
from rlhf.sandbox.command import Command
from rlhf.sandbox.folder import NOBODY, WRITABLE, is_root
from rlhf.sandbox.launch import HELD, CannotStart, Started, readable, variables, wait_until_held

_FOR_GIT = {"GIT_CONFIG_NOSYSTEM": "1"}  # it would stop at an /etc/gitconfig that it sees and cannot read
_DEVICES = ["/dev/null", "/dev/zero", "/dev/random", "/dev/urandom"]
# sandlock itself makes these calls in this process, so it must deny them to the command alone.
_USED_BY_SANDLOCK = [
    "memfd_create",
    "pidfd_getfd",
    "process_vm_readv",
    "process_vm_writev",
    "ptrace",
    "semget",
    "shmget",
]
_PR_SET_DUMPABLE, _PR_SET_KEEPCAPS, _PR_CAP_AMBIENT, _RAISE = 4, 8, 47, 2
_CAP_DAC_READ_SEARCH, _CAP_DAC_OVERRIDE, _CAPABILITY_VERSION = 2, 1, 0x20080522
# The command inherits this thread's filter, which the supervisor must not have.
_starter = ThreadPoolExecutor(1)


def start(command: Command, folder: Path) -> Started:
    if (found := sandlock.landlock_abi_version()) < (needed := sandlock.min_landlock_abi()):
        raise CannotStart(f"it needs version {needed} of Landlock, and this kernel has {max(found, 0)}")
    if command.root:
        raise CannotStart("it cannot show sandbox.root")
    listener = socket.create_server(("127.0.0.1", 0)) if command.has_endpoint else None
    port = listener.getsockname()[1] if listener else None
    endpoint = [f"tcp://127.0.0.1:{port}"] if port else []
    policy = sandlock.Sandbox(
        fs_readable=list(map(str, readable(command))),
        fs_writable=[*(str(folder / name) for name in WRITABLE), *_DEVICES],
        net_allow=["tcp://*:*", "udp://*:*"] if command.network else endpoint,
        # Without any rule sandlock 0.9 leaves TCP to Landlock, which a send with MSG_FASTOPEN passes.
        net_deny=[] if command.network or port else ["*"],
        net_allow_bind=["*"] if command.network else [],
        extra_deny_syscalls=_USED_BY_SANDLOCK,
        max_processes=command.max_processes,
        cwd=str(folder / "work"),
        clean_env=True,
        env=_FOR_GIT | variables(command, folder / "work", folder / "tmp", port),
    )
    os.environ.clear()  # `clean_env` is documented to keep five variables
    if is_root():
        _become_nobody()
    rules = {name: rule for name, rule in seccomp.ALWAYS.items() if name not in _USED_BY_SANDLOCK}
    _starter.submit(seccomp.install, rules | seccomp.WITHOUT_NAMESPACES).result()
    try:
        process = _starter.submit(
            policy.popen, [*HELD, *command.argv], *[sandlock.StdioMode.PIPED] * 3
        ).result()
    except RuntimeError as error:
        raise CannotStart(str(error)) from None
    wait_until_held(process)
    return Started(process, listener, own_processes=0)


def _become_nobody() -> None:
    """Give up root, but for a capability that passes through closed folders, as to a Python under /root.

    Landlock binds a process whatever its capabilities. Docker grants only the second of the two that serve.
    """
    libc = ctypes.CDLL(None, use_errno=True)
    libc.prctl(_PR_SET_KEEPCAPS, 1, 0, 0, 0)
    os.setgroups([])
    os.setresgid(NOBODY, NOBODY, NOBODY)
    os.setresuid(NOBODY, NOBODY, NOBODY)
    libc.prctl(_PR_SET_DUMPABLE, 1, 0, 0, 0)  # or sandlock could not look into its child
    for capability in _CAP_DAC_READ_SEARCH, _CAP_DAC_OVERRIDE:
        sets = struct.pack("6I", *[1 << capability] * 3, 0, 0, 0)
        if not libc.capset(struct.pack("Ii", _CAPABILITY_VERSION, 0), sets):
            libc.prctl(_PR_CAP_AMBIENT, _RAISE, capability, 0, 0)
            return
    raise CannotStart("as root it needs the capability DAC_READ_SEARCH or DAC_OVERRIDE")
