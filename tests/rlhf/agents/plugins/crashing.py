import os
import signal
from pathlib import Path


async def play(row, chat):
    await chat(row["prompt"])
    if row["case"] == "crashes":
        Path(f"crash_{os.getpid()}").touch()
        os.kill(os.getpid(), signal.SIGKILL)
    return 2
