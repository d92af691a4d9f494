"""End one run again and again, in every way, and compare its weights with an unbroken run's.

    python -m benchmarks.chaos --endings 30 --seed 0

The ways and the moments follow from the seed. It signals only the run's own processes.
"""

import argparse
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import psutil
from safetensors.torch import load_file

from benchmarks.workloads import WORKLOADS

STALL_S = 30
_PATIENCE_S = 300
_STEPS_FOR_EACH_ENDING = 4
# Each process that imports this starts a child that leaves the process group.
REWARD = """
import subprocess, time
subprocess.Popen(["sleep", "3600"], start_new_session=True)

def compute_score(solution_str):
    time.sleep(0.01)  # which makes steps long enough to be hit anywhere
    words = solution_str.split()
    return sum(word[-1] in "13579" for word in words) / max(len(words), 1)
"""


@dataclass
class Attempt:
    """One start of the command, and every process that it has had."""

    controller: subprocess.Popen
    pid: int  # which leads a process group. The tests' `controller` only stands in for that process
    family: set[psutil.Process] = field(default_factory=set)

    def look(self) -> None:
        with suppress(psutil.Error):
            self.family.update(psutil.Process(self.pid).children(recursive=True))

    def signal_one(self, name: str, number: int) -> None:
        """Signal the newest of its processes whose name begins so."""
        for process in sorted(self.family, key=lambda each: -each.create_time()):
            with suppress(psutil.Error):
                if process.name().startswith(name) and process.status() != psutil.STATUS_ZOMBIE:
                    return process.send_signal(number)
        raise AssertionError(f"the run has no process called {name}")

    def signal_all(self, number: int) -> None:
        """As a scheduler does."""
        self.controller.send_signal(number)
        for process in self.family:
            with suppress(psutil.Error):
                process.send_signal(number)

    def survivors(self) -> list[str]:
        _, alive = psutil.wait_procs(self.family, timeout=20)
        names = []
        for process in alive:
            with suppress(psutil.Error):
                names += [] if process.status() == psutil.STATUS_ZOMBIE else [" ".join(process.cmdline())]
                process.kill()
        return names


# Each way, and the exit status that it must bring; None where the run must go on by itself.
WAYS: dict[str, tuple[Callable[[Attempt], None], int | None]] = {
    "SIGTERM": (lambda run: run.controller.terminate(), 143),
    "Ctrl-C": (lambda run: os.killpg(run.pid, signal.SIGINT), 130),
    "a closed terminal": (lambda run: os.killpg(run.pid, signal.SIGHUP), 129),
    "SIGUSR1 to all": (lambda run: run.signal_all(signal.SIGUSR1), 138),
    "SIGTERM to all": (lambda run: run.signal_all(signal.SIGTERM), 143),
    "SIGKILL": (lambda run: run.controller.kill(), -9),
    "a closed output": (lambda run: run.controller.stdout.close(), None),
    "a killed worker": (lambda run: run.signal_one("ray::Worker", signal.SIGKILL), None),
    "a frozen worker": (lambda run: run.signal_one("ray::Worker", signal.SIGSTOP), None),
    "a killed GCS": (lambda run: run.signal_one("gcs_server", signal.SIGKILL), None),
    "a killed raylet": (lambda run: run.signal_one("raylet", signal.SIGKILL), None),
}


def launch(command: list[str]) -> Attempt:
    """Under nohup the run would otherwise ignore a closed terminal."""
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    controller = subprocess.Popen(["env", "--default-signal", *command], start_new_session=True, **streams)
    return Attempt(controller, controller.pid)


def chaos(start: Callable[[], Attempt], run: Path, ways: list[str], seed: int) -> None:
    """Bring a run to its end, with these endings on the way. Raises if one is handled wrongly."""
    draw, attempt, metrics = random.Random(seed), None, run / "metrics.jsonl"

    def wait_for_a_new_step(attempt: Attempt) -> None:
        """After a restart, the metrics are first cut back, and then grow."""
        deadline, fewest = time.monotonic() + _PATIENCE_S, None
        while True:
            lines = metrics.read_bytes().count(b"\n") if metrics.exists() else 0
            if fewest is not None and lines > fewest + 1:  # one may have been under way
                return attempt.look()
            fewest = lines if fewest is None else min(fewest, lines)
            status = attempt.controller.poll()
            assert status is None, f"the run has ended with status {status}: {output_of(attempt)}"
            assert time.monotonic() < deadline, "the run makes no step"
            time.sleep(0.05)

    def output_of(attempt: Attempt) -> str:
        stdout = attempt.controller.stdout
        return "" if stdout.closed else stdout.read().decode()[-3000:]

    def require_ending(attempt: Attempt, status: int) -> None:
        deadline = time.monotonic() + _PATIENCE_S
        while attempt.controller.poll() is None and time.monotonic() < deadline:
            attempt.look()
            if not attempt.controller.stdout.closed:  # or a full pipe would hold the run up
                os.set_blocking(attempt.controller.stdout.fileno(), False)
                output.append(attempt.controller.stdout.read() or b"")
            time.sleep(0.2)
        assert attempt.controller.returncode == status, (
            attempt.controller.returncode,
            b"".join(output)[-3000:],
        )
        assert not (left := attempt.survivors()), f"left behind: {left}"

    output: list[bytes] = []
    try:
        for way in ways:
            attempt = attempt or start()
            wait_for_a_new_step(attempt)
            time.sleep(draw.uniform(0, 0.6))
            finished = metrics.read_bytes().count(b"\n")
            act, status = WAYS[way]
            act(attempt)
            print(f"{way}, after step {finished}", flush=True)
            if status is not None:
                require_ending(attempt, status)
                saved = max((int(path.name[5:]) for path in run.glob("checkpoints/step_*")), default=0)
                assert status < 0 or saved >= finished, f"{way} saved step {saved}, not {finished}"
                attempt = None
        attempt = attempt or start()
        require_ending(attempt, 0)
    finally:
        if attempt:
            attempt.controller.kill()
            attempt.controller.wait()


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--endings", type=int, default=30)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    ways = random.Random(options.seed).sample(list(WAYS), len(WAYS)) * options.endings
    ways, steps = ways[: options.endings], _STEPS_FOR_EACH_ENDING * options.endings + 8
    with tempfile.TemporaryDirectory() as place:
        folder, workload = Path(place), WORKLOADS["tiny-ppo"]
        workload.write(folder)
        (folder / "reward.py").write_text(REWARD)
        command = [sys.executable, "-m", "rlhf", "train", *workload.overrides(folder), *settings(steps)]
        for name, own in {"broken": ways, "unbroken": []}.items():
            chaos(partial(launch, [*command, f"run.dir={folder / name}"]), folder / name, own, options.seed)
        ours, theirs = (
            load_file(folder / name / "model/model.safetensors") for name in ("broken", "unbroken")
        )
        start = load_file(folder / "model/model.safetensors")
    gap = max(float((ours[name] - theirs[name]).abs().max()) for name in theirs)
    moved = max(float((start[name] - theirs[name]).abs().max()) for name in theirs)
    print(dict(Counter(ways)))
    print(f"{steps} steps moved the weights by {moved:.2g}; the two runs differ by {gap:.2g}")
    sys.exit(gap > 0)


def settings(steps: int) -> list[str]:
    cluster = ["cluster.address=local", "cluster.workers=1", f"cluster.stall_s={STALL_S}"]
    return [*cluster, f"run.steps={steps}", "run.save_every=3", "run.max_restarts=9", "reward.processes=1"]


if __name__ == "__main__":
    main()
