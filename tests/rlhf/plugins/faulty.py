"""A plugin whose process imports nothing slow."""

import os
import time
from pathlib import Path

from rlhf.plugins.runner import Plugin


def load():
    def call(faults):
        """It uses up the first of its faults, each of which is a file."""
        for fault in filter(Path.exists, faults):
            fault.unlink()
            time.sleep(600) if fault.suffix == ".silent" else os._exit(1)
        return "done"

    return Plugin(call, False, None)
