"""Two stages of `make gpu-report`: `python -m benchmarks.gpu_checks machine|learn FIGURES.json`."""

import json
import os
import platform
import shutil
import subprocess
import sys
import tempfile
from importlib.metadata import distributions
from pathlib import Path
from statistics import fmean
from typing import Any

import psutil
import torch

from benchmarks.gpu_findings import MAX_GAP
from benchmarks.workloads import WORKLOADS
from rlhf.runs.files import read_metrics
from workers import machine

type Result = tuple[dict[str, Any], list[str]]  # figures, and what is wrong

GIB = 2**30
_PACKAGES = ("torch", "vllm", "megatron-core", "ray", "transformers", "triton", "trl", "verl")
_PACKAGES += ("flash-attn", "fla-core", "flashinfer-cubin")
_NEEDED_GIB = {"GPU GiB": 75, "host GiB": 110, "free disk GiB": 100}  # by the largest test, PPO on 3B
_STEPS, _LEAST_GAIN = 20, 0.2


def check_machine() -> Result:
    usable = torch.cuda.is_available()
    figures: dict[str, Any] = {
        "GPUs": torch.cuda.device_count(),
        "GPU": torch.cuda.get_device_name() if usable else None,
        "GPU GiB": round(torch.cuda.mem_get_info()[0] / GIB, 1) if usable else None,  # that are free
        "driver": machine.driver_version(),
        "C compiler": machine.c_compiler(),
        "Python.h": machine.python_header().exists(),
        "nvcc": machine.nvcc(),
        "cores": len(os.sched_getaffinity(0)),
        "host GiB": round(psutil.virtual_memory().total / GIB),
        "free disk GiB": round(shutil.disk_usage(tempfile.gettempdir()).free / GIB),
        "python": platform.python_version(),
        **{each.name: each.version for each in distributions() if each.name in _PACKAGES},
    }
    if not figures["GPUs"] and not figures["driver"]:
        return figures, []
    problems = machine.gpu_problems()
    for name, needed in _NEEDED_GIB.items() if usable else ():
        if figures[name] < needed:
            problems.append(f"{name} is {figures[name]}, and the largest stage needs {needed}")
    return figures, problems


def learn() -> Result:
    with tempfile.TemporaryDirectory() as place:
        folder, workload = Path(place), WORKLOADS["learn"]
        workload.write(folder)
        run = [f"run.dir={folder}/run", f"run.steps={_STEPS}", "cluster.workers=1", "cluster.address=local"]
        status = subprocess.call([sys.executable, "-m", "rlhf", "train", *workload.overrides(folder), *run])
        if status:
            for log in sorted((folder / "run" / "logs").glob("*.log")):
                print(f"{log.name}:\n{log.read_text(errors='replace')[-5000:]}")
            return {}, [f"the run ended with status {status}"]
        rows = read_metrics(folder / "run")
    first, last = (fmean(row["reward/mean"] for row in part) for part in (rows[:4], rows[-4:]))
    gap = max(row["rollout/logprob_gap"] for row in rows)
    problems = [] if last > first + _LEAST_GAIN else [f"the reward went only from {first:.2f} to {last:.2f}"]
    problems += [] if gap < MAX_GAP else [f"the sampler's gap reached {gap:.3f}"]
    return {"first reward": first, "last reward": last, "sampler gap": gap}, problems


if __name__ == "__main__":
    figures, problems = {"machine": check_machine, "learn": learn}[sys.argv[1]]()
    Path(sys.argv[2]).write_text(json.dumps(figures))
    sys.exit("\n".join(problems) or None)
