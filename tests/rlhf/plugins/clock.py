"""A clock for the pool that counts only the time which plugins spend here on purpose.

However busy the machine is, a call that does not do so meets any limit. The `clock` fixture installs it.
"""

import os
import time
from pathlib import Path

VARIABLE = "CLOCK_FILE"  # which grows by a byte each millisecond


def monotonic():
    """Real time adds next to nothing, so that two readings still differ."""
    return Path(os.environ[VARIABLE]).stat().st_size / 1000 + time.monotonic() / 1e6


def spend(seconds):
    time.sleep(seconds)
    with Path(os.environ[VARIABLE]).open("ab") as file:
        file.write(bytes(round(1000 * seconds)))


def hang():
    while True:
        spend(0.01)
