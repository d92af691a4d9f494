"""Grades all of HumanEval under each local back end, with the solutions and without, and gives the rate.

python -m benchmarks.sandbox ../shared/data/humaneval/HumanEval.jsonl.gz
"""

import asyncio
import gzip
import json
import os
import sys
import time
from pathlib import Path

from models.errors import UserError
from rlhf.config.sandbox import LOCAL_BACKENDS, SandboxSettings
from rlhf.rewards.code.grader import code
from rlhf.sandbox.box import Sandbox, working_backend


async def scores(rows: list[dict], responses: list[str]) -> list[float]:
    calls = (code(response, None, row, row["prompt"]) for row, response in zip(rows, responses, strict=True))
    return [each["score"] for each in await asyncio.gather(*calls)]


def main(path: Path) -> None:
    rows = [json.loads(line) for line in gzip.decompress(path.read_bytes()).splitlines()]
    print(f"{len(rows)} problems on {len(os.sched_getaffinity(0))} cores")
    for backend in LOCAL_BACKENDS:
        Sandbox.defaults = SandboxSettings(backend=backend)
        try:
            working_backend(Sandbox.defaults)
        except UserError as error:
            print(error)
            continue
        for name, expected in ("solutions", 1), ("no bodies", 0):
            began = time.perf_counter()
            found = asyncio.run(scores(rows, [row["canonical_solution"] if expected else "" for row in rows]))
            rate = len(rows) / (time.perf_counter() - began)
            print(f"{backend:10}  {name}: {sum(found):3.0f} pass, {rate:.1f} programs a second")
            if wrong := [row["task_id"] for row, score in zip(rows, found, strict=True) if score != expected]:
                sys.exit(f"These should score {expected}: {', '.join(wrong)}")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
