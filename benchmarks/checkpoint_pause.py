"""How long a checkpoint holds training up: `python -m benchmarks.checkpoint_pause [OVERRIDE ...]`.

On SmolLM2-135M's shape, it saves after every second step, and takes the time between the ends of steps.
The pause is what a step after a save takes beyond one after none, so it includes the slowing of that step by
the writing. Only the command line is used, so it also measures other releases.
"""

import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from statistics import fmean

from benchmarks.workloads import WORKLOADS

STEPS = 8


def main() -> None:
    workload = replace(WORKLOADS["cpu-short"], prompts=4, prompt_tokens=(6, 6), stop_one_in=10**6, kl_coef=0)
    with tempfile.TemporaryDirectory() as place:
        folder = Path(place)
        workload.write(folder)
        run = [f"run.dir={folder}/run", f"run.steps={STEPS}", "run.save_every=2", "cluster.address=local"]
        command = [sys.executable, "-m", "rlhf", "train", *workload.overrides(folder), *run, *sys.argv[1:]]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
            ends = [time.perf_counter() for line in process.stdout or () if line.startswith("step")]
    if process.returncode:
        sys.exit("the run failed")
    seconds = [later - earlier for earlier, later in pairwise(ends)]  # of steps 2, 3, ...
    after_save, plain = fmean(seconds[1::2]), fmean(seconds[2::2])
    print(f"a step takes {plain:.2f} s, and {after_save:.2f} s after a save")
    print(f"the pause is {after_save - plain:.2f} s")


if __name__ == "__main__":
    main()
