import os
import signal


async def play(row, chat):
    await chat(row["prompt"])
    if row["case"] == "crashes":
        os.kill(os.getpid(), signal.SIGKILL)
    return 2
