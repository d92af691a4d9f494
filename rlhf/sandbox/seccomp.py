"""The filter of system calls, as the kernel's classic BPF."""

import ctypes
import errno
import os
import socket
import struct
from collections.abc import Iterable

from rlhf.sandbox.launch import CannotStart

_MACHINES = {"x86_64": 0xC000003E, "aarch64": 0xC00000B7}  # AUDIT_ARCH_*; the numbers below go in this order
DENIED = {
    # They would read another process, such as the one that holds a problem's tests.
    "ptrace": (101, 117),
    "process_vm_readv": (310, 270),
    "process_vm_writev": (311, 271),
    "pidfd_getfd": (438, 438),
    # They would hold memory that no process accounts for, or fill a disk faster than it is measured.
    "memfd_create": (319, 279),
    "memfd_secret": (447, 447),
    "shmget": (29, 194),
    "msgget": (68, 186),
    "semget": (64, 190),
    "fallocate": (285, 47),
    # They would reach the user's keys, or parts of the kernel that an ordinary program does not need.
    "add_key": (248, 217),
    "request_key": (249, 218),
    "keyctl": (250, 219),
    "unshare": (272, 97),
    "bpf": (321, 280),
    "perf_event_open": (298, 241),
    "userfaultfd": (323, 282),
    "io_uring_setup": (425, 425),
}
_CLONE, _CLONE3, _SOCKET, _PRLIMIT = (56, 220), (435, 435), (41, 198), (302, 261)
_FAMILIES = socket.AF_UNIX, socket.AF_INET, socket.AF_INET6, socket.AF_NETLINK  # a vsock leaves any namespace
_PROTOCOLS = 0, socket.IPPROTO_TCP, socket.IPPROTO_UDP  # Landlock overlooks others, such as MPTCP
_PR_SET_NO_NEW_PRIVS, _PR_SET_SECCOMP, _MODE_FILTER = 38, 22, 2
_FIRST_OF_X32 = 0x40000000

_LOAD, _IF_EQUAL, _IF_AT_LEAST, _IF_ANY_BIT, _RETURN = 0x20, 0x15, 0x35, 0x45, 0x06
_NUMBER_AT, _MACHINE_AT, _FIRST_ARGUMENT_AT, _THIRD_ARGUMENT_AT = 0, 4, 16, 32  # in `struct seccomp_data`


def _step(code: int, value: int, skip_if_so: int = 0, skip_if_not: int = 0) -> bytes:
    return struct.pack("HBBI", code, skip_if_so, skip_if_not, value)


_ALLOW = _step(_RETURN, 0x7FFF0000)
_DENY = _step(_RETURN, 0x50000 | errno.EOPNOTSUPP)  # on which glibc writes zeros in place of `fallocate`
_UNKNOWN = _step(_RETURN, 0x50000 | errno.ENOSYS)  # on which it tries `clone`, whose flags a filter can read


def program(denied: Iterable[str]) -> bytes:
    """A filter that denies these of `DENIED`, new user namespaces, others' limits and unusual sockets."""
    if (machine := os.uname().machine) not in _MACHINES:
        raise CannotStart(f"there is no filter of system calls for {machine}")
    column = list(_MACHINES).index(machine)

    def for_call(numbers: tuple[int, int], *steps: bytes) -> list[bytes]:
        return [_step(_IF_EQUAL, numbers[column], skip_if_not=len(steps)), *steps]

    def one_of(at: int, values: tuple[int, ...]) -> list[bytes]:
        tests = [_step(_IF_EQUAL, each, skip_if_so=len(values) - index) for index, each in enumerate(values)]
        return [_step(_LOAD, at), *tests, _DENY]

    flags = _step(_LOAD, _FIRST_ARGUMENT_AT), _step(_IF_ANY_BIT, os.CLONE_NEWUSER, skip_if_not=1), _DENY
    kinds = *one_of(_FIRST_ARGUMENT_AT, _FAMILIES), *one_of(_THIRD_ARGUMENT_AT, _PROTOCOLS)
    steps = [_step(_LOAD, _MACHINE_AT), _step(_IF_EQUAL, _MACHINES[machine], skip_if_so=1), _DENY]
    steps += [_step(_LOAD, _NUMBER_AT), _step(_IF_AT_LEAST, _FIRST_OF_X32, skip_if_not=1), _DENY]
    for name in denied:
        steps += for_call(DENIED[name], _DENY)
    steps += for_call(_CLONE3, _UNKNOWN)
    steps += for_call(_CLONE, *flags, _ALLOW)
    steps += for_call(_PRLIMIT, *one_of(_FIRST_ARGUMENT_AT, (0,)), _ALLOW)
    steps += for_call(_SOCKET, *kinds, _ALLOW)
    return b"".join([*steps, _ALLOW])


def install(filter_program: bytes) -> None:
    """Apply a filter to this thread, and to all that it starts."""
    libc, steps = ctypes.CDLL(None, use_errno=True), ctypes.create_string_buffer(filter_program)
    header = struct.pack("HP", len(filter_program) // len(_ALLOW), ctypes.addressof(steps))
    if libc.prctl(_PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) or libc.prctl(
        _PR_SET_SECCOMP, _MODE_FILTER, header, 0, 0
    ):
        raise CannotStart(f"cannot filter system calls: {os.strerror(ctypes.get_errno())}")
