"""A plugin whose process imports nothing slow."""

import os
from pathlib import Path

from rlhf.plugins.runner import Plugin
from tests.rlhf.plugins.clock import hang


def load():
    def call(faults):
        """It uses up the first of its faults, each of which is a file."""
        for fault in filter(Path.exists, faults):
            fault.unlink()
            hang() if fault.suffix == ".silent" else os._exit(1)
        return "done"

    return Plugin(call, False, None)
