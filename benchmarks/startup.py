"""The time from `rlhf train` to the end of the first step of `tiny`, in this checkout and in any others.

python -m benchmarks.startup [--against CHECKOUT ...] [--repeats 3]
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.workloads import WORKLOADS

ROOT = Path(__file__).resolve().parents[1]
_LIMIT_S = 300


def seconds_to_first_step(checkout: Path, workload: Path) -> float:
    with tempfile.TemporaryDirectory() as run:
        settings = [*WORKLOADS["tiny"].overrides(workload), f"run.dir={run}", "run.steps=1"]
        command = [sys.executable, "-m", "rlhf", "train", *settings, "cluster.address=local"]
        environment = os.environ | {"PYTHONPATH": str(checkout)}
        started = time.time()
        subprocess.run(
            command, cwd=workload, env=environment, stdout=subprocess.DEVNULL, check=True, timeout=_LIMIT_S
        )
        return Path(run, "samples", "step_1.jsonl").stat().st_mtime - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--against", nargs="*", type=Path, default=[], metavar="CHECKOUT")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    seconds: dict[Path, list[float]] = {checkout.resolve(): [] for checkout in (ROOT, *options.against)}
    with tempfile.TemporaryDirectory() as folder:
        WORKLOADS["tiny"].write(Path(folder))
        for _ in range(1 + options.repeats):  # the first fills the caches of bytecode and of the disk
            for checkout, times in seconds.items():
                times.append(seconds_to_first_step(checkout, Path(folder)))
    medians = {checkout: statistics.median(times[1:]) for checkout, times in seconds.items()}
    for checkout, median in medians.items():
        print(f"{checkout}: {median:.1f} s; this checkout takes {medians[ROOT] / median:.2f} times that")


if __name__ == "__main__":
    main()
