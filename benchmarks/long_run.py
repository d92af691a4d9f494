"""Memory and the run folder's size over 1,000 tiny PPO steps: `python -m benchmarks.long_run`."""

import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

from benchmarks import memory
from benchmarks.workloads import WORKLOADS

STEPS, MARKS = 1000, (225, 475, 725, 975)  # halfway between saves
ALLOWED_GROWTH = 1.05


def sizes(pid: int, run: Path) -> dict[str, float]:
    controller, *others = memory.family(pid)
    workers = [each for each in others if each.name().startswith("ray::Host")]
    parts = {"controller": [controller], "workers": workers, "Ray and rewards": list({*others} - {*workers})}
    files = {path: path.stat().st_size for path in run.rglob("*") if path.is_file()}
    metrics = files.pop(run / "metrics.jsonl")
    used = {name: memory.host_bytes(processes) for name, processes in parts.items()}
    return {
        name: size / 2**20
        for name, size in (used | {"folder": sum(files.values()), "metrics": metrics}).items()
    }


def main() -> None:
    with tempfile.TemporaryDirectory() as place:
        folder, workload, rows = Path(place), WORKLOADS["tiny-ppo"], []
        workload.write(folder)
        run = folder / "run"
        given = [*workload.overrides(folder), f"run.dir={run}", f"run.steps={STEPS}", "run.save_every=50"]
        given += ["run.samples_mb=2", "cluster.workers=2", "cluster.address=local", "cluster.device=cpu"]
        with subprocess.Popen(
            [sys.executable, "-m", "rlhf", "train", *given], stdout=subprocess.DEVNULL
        ) as process:
            while process.poll() is None and len(rows) < len(MARKS):
                time.sleep(0.2)
                with suppress(FileNotFoundError):  # not yet written, or rotated away
                    if (run / "metrics.jsonl").read_bytes().count(b"\n") >= MARKS[len(rows)]:
                        rows.append(sizes(process.pid, run))
                        cells = "  ".join(f"{name} {size:.1f}" for name, size in rows[-1].items())
                        print(f"step {MARKS[len(rows) - 1]}, MiB: {cells}")
    grown = [
        name for name in rows[0] if name != "metrics" and rows[-1][name] > ALLOWED_GROWTH * rows[0][name]
    ]
    sys.exit(process.returncode or (f"grew by more than 5%: {', '.join(grown)}" if grown else 0))


if __name__ == "__main__":
    main()
