"""The filters of system calls, as the kernel's classic BPF. A rule is the steps that decide one call."""

import ctypes
import errno
import os
import socket
import struct

from rlhf.sandbox.launch import CannotStart
from rlhf.sandbox.system_calls import MACHINES, NUMBERS

type Rules = dict[str, list[bytes]]  # by the call's name

_LOAD, _AND, _IF_EQUAL, _IF_AT_LEAST, _RETURN = 0x20, 0x54, 0x15, 0x35, 0x06
_NUMBER_AT, _MACHINE_AT, _ARGUMENTS_AT = 0, 4, 16  # in `struct seccomp_data`
_FIRST_OF_X32 = 0x40000000
_PR_SET_NO_NEW_PRIVS, _PR_SET_SECCOMP, _MODE_FILTER = 38, 22, 2


def _step(code: int, value: int, skip_if_so: int = 0, skip_if_not: int = 0) -> bytes:
    return struct.pack("HBBI", code, skip_if_so, skip_if_not, value)


_ALLOW = _step(_RETURN, 0x7FFF0000)
_DENY = _step(_RETURN, 0x50000 | errno.EOPNOTSUPP)  # on which glibc writes zeros in place of `fallocate`
_UNKNOWN = _step(_RETURN, 0x50000 | errno.ENOSYS)
_IGNORE = _step(_RETURN, 0x50000)  # the call does nothing, and reports success


def _require(argument: int, *values: int, bits: int = 0xFFFFFFFF, otherwise: bytes = _DENY) -> list[bytes]:
    """Steps that go on only if these bits of the argument have one of the values."""
    tests = [_step(_IF_EQUAL, value, skip_if_so=len(values) - at) for at, value in enumerate(values)]
    return [_step(_LOAD, _ARGUMENTS_AT + 8 * argument), _step(_AND, bits), *tests, otherwise]


def _for_each(names: str, step: bytes) -> Rules:
    return {name: [step] for name in names.split()}


ALWAYS: Rules = {
    # They would read another process, such as the one that holds a problem's tests.
    **_for_each("ptrace process_vm_readv process_vm_writev pidfd_getfd", _DENY),
    # They would hold memory that no process accounts for, or fill a disk faster than it is measured.
    **_for_each("memfd_create memfd_secret shmget msgget semget mq_open mq_unlink fallocate", _DENY),
    # They would reach the user's keys, or parts of the kernel that an ordinary program does not need.
    **_for_each("add_key request_key keyctl unshare bpf perf_event_open userfaultfd io_uring_setup", _DENY),
    "clone": _require(0, 0, bits=os.CLONE_NEWUSER),
    "clone3": [_UNKNOWN],  # glibc then tries `clone`, whose flags a filter can read
    "prlimit64": _require(0, 0),  # a process sets only its own limits
    "socket": [
        *_require(0, socket.AF_UNIX, socket.AF_INET, socket.AF_INET6, socket.AF_NETLINK),  # no vsock
        *_require(2, 0, socket.IPPROTO_TCP, socket.IPPROTO_UDP),  # Landlock overlooks others, such as MPTCP
    ],
}
# Without namespaces a command can name the user's files and processes, and Landlock guards only the files'
# contents. A filter cannot tell whose file is meant. Programs such as `touch` would stop at an error.
WITHOUT_NAMESPACES: Rules = {
    **_for_each("chmod fchmod fchmodat fchmodat2 chown fchown lchown fchownat", _IGNORE),
    **_for_each("utime utimes futimesat utimensat", _IGNORE),
    **_for_each("setpriority ioprio_set sched_setparam sched_setscheduler sched_setattr", _IGNORE),
    "sched_setaffinity": _require(0, 0, otherwise=_IGNORE),
    **_for_each("setxattr lsetxattr fsetxattr setxattrat file_setattr", _DENY),
    **_for_each("removexattr lremovexattr fremovexattr removexattrat", _DENY),
    **_for_each("inotify_add_watch fanotify_mark", _DENY),
    # Those of terminals and pipes, of sockets, and of seccomp for sandlock. The others set a file's flags.
    "ioctl": _require(1, 0x5400, 0x8900, 0x2100, bits=0xFF00),
}


def program(rules: Rules) -> bytes:
    """The filter. It allows a call that has no rule, or that passes its rule."""
    if (machine := os.uname().machine) not in MACHINES:
        raise CannotStart(f"there is no filter of system calls for {machine}")
    steps = [_step(_LOAD, _MACHINE_AT), _step(_IF_EQUAL, MACHINES[machine], skip_if_so=1), _DENY]
    steps += [_step(_LOAD, _NUMBER_AT), _step(_IF_AT_LEAST, _FIRST_OF_X32, skip_if_not=1), _DENY]
    for name, rule in rules.items():
        if (number := NUMBERS[name][list(MACHINES).index(machine)]) is not None:
            steps += [_step(_IF_EQUAL, number, skip_if_not=len(rule) + 1), *rule, _ALLOW]
    return b"".join([*steps, _ALLOW])


def install(rules: Rules) -> None:
    """Apply the rules to this thread, and to all that it starts."""
    libc, steps = ctypes.CDLL(None, use_errno=True), ctypes.create_string_buffer(program(rules))
    header = struct.pack("HP", len(steps) // len(_ALLOW), ctypes.addressof(steps))
    libc.prctl(_PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
    if libc.prctl(_PR_SET_SECCOMP, _MODE_FILTER, header, 0, 0):
        raise CannotStart(f"cannot filter system calls: {os.strerror(ctypes.get_errno())}")
