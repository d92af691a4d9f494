"""`guardian.py FOLDER PID...` clears a private Ray away once standard input closes, as it does on any exit.

Ray 2.61's shutdown does not wait for the raylet's children, and after a SIGKILL its agents stay for a minute.
"""

import select
import shutil
import signal
import sys
from contextlib import suppress

import psutil


def guard(folder: str, *pids: str) -> None:
    roots = []
    for pid in pids:
        with suppress(psutil.NoSuchProcess):  # a run can end before this process is up
            roots.append(psutil.Process(int(pid)))
    family = set(roots)
    while True:
        for root in roots:
            with suppress(psutil.Error):
                family.update(root.children(recursive=True))
        family = {each for each in family if each.is_running()}
        if select.select([sys.stdin], [], [], 1)[0]:
            break
    for process in family:
        with suppress(psutil.Error):  # psutil refuses an id that another process has taken since
            process.kill()
    shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    for number in signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2:
        signal.signal(number, signal.SIG_IGN)  # a scheduler signals every process of a job
    guard(*sys.argv[1:])
