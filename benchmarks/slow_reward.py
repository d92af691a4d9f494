"""A step with a slow reward, beside its generation and its scoring alone: `python -m benchmarks.slow_reward`.

Responses have geometric lengths, so they end throughout generation. The reward waits, as a judge would.
"""

import tempfile
import time
from pathlib import Path
from statistics import median

import rlhf
from benchmarks.workloads import WORKLOADS
from rlhf.runs.files import read_metrics

STEPS = 4
_REWARD = """
import time

def compute_score(solution_str):
    time.sleep(float(open({pause!r}).read()))
    return len(solution_str) % 2
"""


def main() -> None:
    workload = WORKLOADS["tiny-long"]
    with tempfile.TemporaryDirectory() as place:
        folder = Path(place)
        workload.write(folder)
        pause = folder / "pause"
        (folder / "reward.py").write_text(_REWARD.format(pause=str(pause)))
        given = [
            *workload.overrides(folder),
            "reward.processes=1",
            "cluster.address=local",
            "cluster.workers=1",
        ]

        pause.write_text("0")
        with rlhf.Workers(rlhf.load_config([*given, f"run.dir={folder}/apart"])) as workers:
            generation, scoring = [], []
            for step in range(1, STEPS + 1):
                prompts, start = workers.prompts(step), time.perf_counter()
                batch = workers.generate(prompts, step)
                generation.append(time.perf_counter() - start)
                if step == 1:  # as slow as generation, where overlapping gains the most
                    pause.write_text(str(generation[0] / len(batch)))
                start = time.perf_counter()
                workers.score(prompts, batch, step)
                scoring.append(time.perf_counter() - start)
        run = rlhf.train(rlhf.load_config([*given, f"run.dir={folder}/run", f"run.steps={STEPS}"]))
        together = median(row["time/generate"] + row["time/reward"] for row in read_metrics(run))
    generate, score = median(generation), median(scoring)
    print(f"generation alone {generate:.1f} s, scoring alone {score:.1f} s, both in a step {together:.1f} s")
    longer, both = max(generate, score), generate + score
    print(f"{together / longer:.2f} times the longer, {together / both:.2f} times the sum")


if __name__ == "__main__":
    main()
