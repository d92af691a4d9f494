"""What partial rollouts gain where a few responses are long: `python -m benchmarks.tail tail`.

It runs the workload synchronously, and then once for each further argument, a string of overrides.
All steps count, also the first, in which the backlog fills.
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import fmean

from benchmarks.workloads import WORKLOADS
from rlhf.runs.files import read_metrics


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("variants", nargs="*", default=["rollout.segments=4"])
    parser.add_argument("--steps", type=int, default=16)
    options = parser.parse_args()
    workload, first = WORKLOADS[options.workload], None
    with tempfile.TemporaryDirectory() as place:
        workload.write(folder := Path(place))
        for number, variant in enumerate(["", *options.variants]):
            run = folder / f"run_{number}"
            given = [
                f"run.dir={run}",
                f"run.steps={options.steps}",
                "run.save_every=0",
                "cluster.address=local",
            ]
            command = [
                sys.executable,
                "-m",
                "rlhf",
                "train",
                *workload.overrides(folder),
                *given,
                *variant.split(),
            ]
            subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
            rows = read_metrics(run)
            tokens = sum(row["response/mean_tokens"] for row in rows) * workload.prompts * workload.samples
            speed = sum(row["perf/tokens_per_s"] * row["time/step"] for row in rows) / sum(
                row["time/step"] for row in rows
            )
            steps = sum(row["rollout/decode_steps"] for row in rows) / tokens
            first = first or (speed, steps)
            print(
                f"{variant or 'synchronous'}: {speed:,.0f} tokens/s ({speed / first[0]:.2f} times), "
                f"{steps:.3g} decode steps for each trained token ({steps / first[1]:.0%}); "
                + ", ".join(f"{key} {fmean(row.get(key, 0) for row in rows):.3g}" for key in _MEANS),
                flush=True,
            )


_MEANS = (
    "response/truncated",
    "rollout/staleness",
    "time/step",
    "perf/engines_idle_s",
    "perf/trainers_idle_s",
)

if __name__ == "__main__":
    main()
