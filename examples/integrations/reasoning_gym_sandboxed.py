"""The reward of reasoning_gym_tasks.py inside a sandbox, for the scorers that run the model's answer as code.

rlhf train model.path=MODEL data.train=puzzles.jsonl reward.kwargs.venv=gym \
    reward.fn=examples/integrations/reasoning_gym_sandboxed.py

The sandbox protects the machine, but not the score: such an answer runs beside the solution, and can read it.
"""

import json
from pathlib import Path

import rlhf

FILES = {"tasks.py": Path(__file__).with_name("reasoning_gym_tasks.py").read_text()}
PROGRAM = "import json, sys, tasks; print(tasks.score(*json.load(sys.stdin)))"


async def compute_score(data_source, solution_str, extra_info, venv):
    python = Path(venv).resolve() / "bin" / "python"
    mounts = [
        str(python.parents[1]),
        str(python.resolve().parents[1]),
    ]  # and the Python that it was made from
    async with rlhf.Sandbox(files=FILES, mounts=mounts, timeout_s=30) as box:
        stdin = json.dumps([data_source, solution_str, extra_info])
        result = await box.run([str(python), "-c", PROGRAM], stdin=stdin)
    if result.exit_code:  # reward.on_failure then applies
        raise RuntimeError(f"the scorer has failed: {result.limit or result.stderr[-2000:]}")
    return float(result.stdout.endswith("1.0\n"))
