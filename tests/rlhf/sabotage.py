"""PPO's own loss as a plugin, which brings about failures from inside a worker.

`SABOTAGE` names a folder. A file there called `WHAT-N` makes WHAT happen at or after update N of rank 1.
"""

import os
import signal
import sys
import time
from pathlib import Path

from rlhf.algorithms.losses import ppo

FOLDER = Path(os.environ["SABOTAGE"])


def loss(logprobs, old_logprobs, batch, settings):
    import torch

    losses, clipped = ppo(logprobs, old_logprobs, batch, settings)
    if torch.distributed.get_rank() != 1:
        return losses, clipped
    trainer = sys.modules["workers.cluster.process"].held["trainer"]
    update = trainer.models["actor"].optimizer.updates + 1
    if (FOLDER / f"nan-{update}").exists():
        losses = losses * float("nan")
    for name, act in ACTS.items():
        if (order := FOLDER / f"{name}-{update}").exists():
            order.unlink()
            wait_for_earlier_saves(trainer)
            act()
    return losses, clipped


def wait_for_earlier_saves(trainer):
    """They are written beside the training, and the failure must not hit one of them instead."""
    for writer in trainer._writers:
        writer.has_ended(patient=True)
    while any(FOLDER.glob("run/checkpoints/.*.partial")):
        time.sleep(0.02)


def die(*_, **__):
    os.kill(os.getpid(), signal.SIGKILL)


def die_in_generation():
    from vllm.v1.core.sched.scheduler import Scheduler

    Scheduler.update_from_output = die


def on_next_write(act):
    from workers.training import checkpoint

    append = checkpoint._append

    def once(file, *rest):
        checkpoint._append = append
        act(file)
        return append(file, *rest)

    checkpoint._append = once


def pause(_):
    (FOLDER / "paused").touch()
    while (FOLDER / "paused").exists():
        time.sleep(0.05)


def fill_disk(stream):
    os.dup2(os.open("/dev/full", os.O_WRONLY), stream.fileno())


def run_out_of_memory():
    import torch

    torch.empty(2**60, dtype=torch.uint8)


def stall():
    (FOLDER / "stalled").touch()
    time.sleep(300)


def compute():
    """Slow but healthy."""
    end = time.monotonic() + 8
    while time.monotonic() < end:
        pow(7, 10**5)


ACTS = {
    "die-in-training": die,
    "die-in-generation": die_in_generation,
    "die-in-save": lambda: on_next_write(die),
    "fill-disk": lambda: on_next_write(fill_disk),
    "pause-in-save": lambda: on_next_write(pause),
    "freeze": lambda: os.kill(os.getpid(), signal.SIGSTOP),
    "compute": compute,
    "out-of-memory": run_out_of_memory,
    "stall": stall,
}
