"""Each preset's reward: `python -m benchmarks.presets docs/presets.png`. The plot needs matplotlib."""

import sys
import tempfile
from pathlib import Path
from statistics import fmean

from matplotlib.figure import Figure

import rlhf
from benchmarks.workloads import WORKLOADS
from rlhf.config.loading import BUNDLED
from rlhf.runs.files import read_metrics

STEPS, RISE = 60, 0.2
_WITH_A_TEACHER = {"distill", "self_distill"}


def main(picture: str) -> None:
    figure, rises = Figure(figsize=(7, 3.6), layout="constrained"), {}
    axes = figure.subplots()
    with tempfile.TemporaryDirectory() as place:
        folder, workload = Path(place), WORKLOADS["tiny"]
        workload.write(folder)
        # Each preset keeps its own KL. Two updates a step let the clipping of the losses matter.
        given = [each for each in workload.overrides(folder) if not each.startswith("algorithm")]
        given += ["actor.lr=2e-3", "batch.prompts_per_update=2", f"run.steps={STEPS}", "cluster.workers=1"]
        for preset in sorted(
            {file.stem for file in (BUNDLED / "algorithm").glob("*.yaml")} - _WITH_A_TEACHER
        ):
            run = rlhf.train(rlhf.load_config([*given, f"algorithm={preset}", f"run.dir={folder / preset}"]))
            rewards = [row["reward/mean"] for row in read_metrics(run)]
            rises[preset] = fmean(rewards[:3]), fmean(rewards[-3:])
            axes.plot(range(1, STEPS + 1), rewards, label=preset, linewidth=1.2)
    axes.set(xlabel="step", ylabel="mean reward")
    axes.legend(ncols=3, frameon=False)
    figure.savefig(picture, dpi=110, metadata={"Software": None})
    for preset, (first, last) in rises.items():
        print(f"{preset}: {first:.2f} -> {last:.2f}")
    sys.exit(any(last < first + RISE for first, last in rises.values()))


if __name__ == "__main__":
    main(*sys.argv[1:])
