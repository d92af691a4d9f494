"""The demo with fresh and stale samples, for three seeds: `python -m benchmarks.stale_demo FOLDER PICTURE`.

The runs stay in the folder, and those that have ended are not repeated. The plot needs matplotlib.
"""

import subprocess
import sys
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from rlhf.runs.files import read_metrics

VARIANTS = {"synchronous": [], "rollout.segments=4 rollout.lag=1": ["rollout.segments=4", "rollout.lag=1"]}
SEEDS, EPOCH = range(3), 5


def rewards(run: Path, overrides: list[str]) -> list[float]:
    if not (run / "model").exists():
        demo = [sys.executable, "-m", "rlhf", "train", "--config-name", "demo"]
        subprocess.run([*demo, f"run.dir={run}", *overrides], check=True)
    return [row["reward/mean"] for row in read_metrics(run) if row["step"]]


def main(folder: str, picture: str) -> None:
    figure = Figure(figsize=(7, 3.4), layout="constrained")
    axes = figure.subplots()
    for number, (name, overrides) in enumerate(VARIANTS.items()):
        runs = [rewards(Path(folder, f"{number}_{seed}"), [*overrides, f"run.seed={seed}"]) for seed in SEEDS]
        curves, steps = np.array(runs), range(1, len(runs[0]) + 1)
        axes.plot(steps, curves.T, color=f"C{number}", linewidth=0.6, alpha=0.4)
        axes.plot(steps, curves.mean(0), color=f"C{number}", linewidth=2, label=name)
        print(f"{name}: {curves[:, :EPOCH].mean(1).round(3)} -> {curves[:, -EPOCH:].mean(1).round(3)}")
    axes.set(xlabel="step", ylabel="mean reward", xticks=steps[EPOCH - 1 :: EPOCH])
    axes.legend(frameon=False)
    figure.savefig(picture, dpi=110, metadata={"Software": None})


if __name__ == "__main__":
    main(*sys.argv[1:])
