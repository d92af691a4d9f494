"""`reaper.py LIFELINE COMMAND...` runs a plugin's process, and ends all that it has started, detached or not.

It does so when that process ends, or when the descriptor `LIFELINE` closes, as it does however the controller
goes. A thread in the plugin's process could not act on that while a function holds the GIL.
"""

import ctypes
import os
import signal
import sys
import threading
from contextlib import suppress
from typing import NoReturn

_PR_SET_CHILD_SUBREAPER = 36
SIGNAL_STATUS = 128  # a child that a signal ended makes the reaper exit with this plus the signal's number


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


def describe_ending(status: int) -> str:
    """In words, what a reaper's exit status says of its child."""
    number = -status if status < 0 else status - SIGNAL_STATUS
    is_signal = number in signal.valid_signals()
    return f"signal {number} ({signal.strsignal(number)})" if is_signal else f"status {status}"


if __name__ == "__main__":
    for number in signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2:
        signal.signal(number, lambda *_: None)  # a scheduler signals every process of a job
    if ctypes.CDLL(None, use_errno=True).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0):
        raise OSError(ctypes.get_errno(), "cannot adopt orphaned processes")
    lifeline, command = int(sys.argv[1]), sys.argv[2:]
    os.set_inheritable(lifeline, False)
    # The child's connection stays open here too, so that it closes only once the child's status is known.
    _reap(os.posix_spawn(command[0], command, os.environ), lifeline)
