"""A parent for a plugin's process, which ends all that the plugin has started, detached or not."""

import ctypes
import os
import signal
import threading
from contextlib import suppress
from typing import NoReturn

_PR_SET_CHILD_SUBREAPER = 36
SIGNAL_STATUS = 128  # a child that a signal ended makes the reaper exit with this plus the signal's number


def fork_under_reaper(childs_descriptor: int, lifeline: int) -> None:
    """Returns in a child. The calling process stays until that child ends or the `lifeline` closes.

    That closes when the controller is gone, however it went. A thread in the child could not act on
    that while a function holds the GIL.
    """
    if ctypes.CDLL(None, use_errno=True).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0):
        raise OSError(ctypes.get_errno(), "cannot adopt orphaned processes")
    if child := os.fork():
        os.close(childs_descriptor)
        _reap(child, lifeline)
    os.close(lifeline)


def _reap(child: int, lifeline: int) -> NoReturn:
    """Wait for the child, end all its descendants, and exit with its status."""
    import psutil

    def kill_descendants() -> None:
        for process in psutil.Process().children(recursive=True):
            with suppress(psutil.Error):
                process.kill()

    def follow_the_controller() -> None:
        os.read(lifeline, 1)
        kill_descendants()

    threading.Thread(target=follow_the_controller, daemon=True).start()
    ended, status = os.wait()
    while ended != child:
        ended, status = os.wait()
    with suppress(ChildProcessError):  # raised once no child is left
        while True:
            kill_descendants()
            os.wait()
    code = os.waitstatus_to_exitcode(status)
    os._exit(code if code >= 0 else SIGNAL_STATUS - code)


def describe_ending(status: int | None) -> str:
    """In words, what a reaper's exit status says of its child."""
    number = -(status or 0) if (status or 0) < 0 else (status or 0) - SIGNAL_STATUS
    if number in signal.valid_signals():
        return f"signal {number} ({signal.strsignal(number)})"
    return f"status {status or 0}"
