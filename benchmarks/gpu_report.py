"""Everything worth knowing about a GPU machine, in one report: `make gpu-report`.

It checks the machine, runs the GPU tests and a short run that must learn, and times the yardstick beside TRL
and verl where they are installed. It needs no network and goes on past a failure. Run it again to resume with
the stages that have not passed. Without a GPU it runs on the tiny workload.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

from benchmarks.compare import OFFLINE
from benchmarks.gpu_findings import markdown, targets
from models.files.storage import private_cache
from rlhf import secrets
from rlhf.runs.files import write_atomically

ROOT = Path(__file__).parents[1]
STAGE_S = 510
_LOG_CHARACTERS = 20_000  # the end of each log that the report quotes
_LONG_TESTS = {
    "grpo": "follows_the_trainer and grpo",
    "ppo": "follows_the_trainer and ppo",
    "plan": "planned_peak",
    "3b": "llama_3b",
    **{name: f"cheaper_tokens and {name}" for name in ("ngram", "medusa", "eagle", "fp8")},
}
_GPU_TESTS = {"kernels": " and ".join(f"not ({each})" for each in _LONG_TESTS.values()), **_LONG_TESTS}


@dataclass(frozen=True)
class Stage:
    name: str
    arguments: list[str]  # for Python. `{json}` is a file for its figures, and `{scratch}` a temporary folder
    absent: str | None = None  # why it cannot run here


def stages(on_gpu: bool, verl_path: Path | None) -> list[Stage]:
    no_gpu = None if on_gpu else "there is no usable GPU"
    files = ["tests/test_gpu.py", "tests/test_gpu_kernels.py"]
    pytest = ["-m", "pytest", "-m", "gpu", "-q", "--basetemp={scratch}", *files, "-k"]
    found = [Stage("machine", ["-m", "benchmarks.gpu_checks", "machine", "{json}"])]
    found += [Stage(f"test-{name}", [*pytest, tests], no_gpu) for name, tests in _GPU_TESTS.items()]
    found += [Stage("learn", ["-m", "benchmarks.gpu_checks", "learn", "{json}"])]
    for workload in ("yardstick", "short") if on_gpu else ("tiny",):
        for system in "rlhf", "trl", "verl":
            compare = ["-m", "benchmarks.compare", workload, "--systems", system, "--minutes", "7"]
            compare += ["--json", "{json}", *(["--verl-path", str(verl_path)] if verl_path else [])]
            absent = None if find_spec(system) else f"{system} is not installed"
            found.append(
                Stage(f"{workload}-{system}", compare, absent or (no_gpu if system == "verl" else None))
            )
    return [*found, Stage("tail", ["-m", "benchmarks.tail", "tail", "--steps", "4"], no_gpu)]


def run(stage: Stage, folder: Path, limit_s: float = STAGE_S) -> dict[str, Any]:
    """The stage's `status`, with its `seconds`, `log` and `figures` if it ran."""
    if stage.absent:
        return {"status": "not run", "reason": stage.absent}
    log, figures, start = folder / f"{stage.name}.log", folder / f"{stage.name}.json", time.monotonic()
    figures.unlink(missing_ok=True)
    with tempfile.TemporaryDirectory() as scratch, log.open("w") as output:
        arguments = [
            each.replace("{json}", str(figures)).replace("{scratch}", scratch) for each in stage.arguments
        ]
        environment = os.environ | OFFLINE | {"TMPDIR": scratch, **_lasting_caches()}
        process = subprocess.Popen(
            [sys.executable, *arguments],
            cwd=ROOT,
            env=environment,
            stdout=output,
            stderr=output,
            process_group=0,
        )
        try:
            reason = f"exit status {process.returncode}" if process.wait(limit_s) else None
        except subprocess.TimeoutExpired:
            reason = f"it took more than {limit_s:g} s"
        finally:
            if process.returncode is None:
                os.killpg(process.pid, signal.SIGKILL)
                process.wait()
    log.write_text(text := secrets.redacted(log.read_text(errors="replace")))
    return {
        "status": "failed" if reason else "passed",
        "reason": reason,
        "seconds": round(time.monotonic() - start),
        "commit": _commit(),  # a resumed report may span several
        "figures": json.loads(figures.read_text()) if figures.exists() else None,
        "log": text[-_LOG_CHARACTERS:],
    }


def _commit() -> str | None:
    command = ["git", "describe", "--always", "--dirty"]
    try:
        return subprocess.check_output(command, cwd=ROOT, text=True, stderr=subprocess.DEVNULL).strip()
    except (OSError, subprocess.CalledProcessError):
        return None


def _lasting_caches() -> dict[str, str]:
    """Compiled kernels outlast a stage's temporary folder."""
    names = {"VLLM_CACHE_ROOT": "vllm", "TRITON_CACHE_DIR": "triton", "TORCHINDUCTOR_CACHE_DIR": "inductor"}
    return {name: os.environ.get(name, str(private_cache() / folder)) for name, folder in names.items()}


def report(all_stages: list[Stage], folder: Path, only: list[str]) -> bool:
    """Run the stages named, or those that have not passed. Returns whether none has failed."""
    (folder / "logs").mkdir(parents=True, exist_ok=True)
    file = folder / "report.json"
    results = json.loads(file.read_text())["stages"] if file.exists() else {}
    for stage in all_stages:
        passed = results.get(stage.name, {}).get("status") == "passed"
        if stage.name in only or not (only or passed):
            print(f"{stage.name}: ", end="", flush=True)
            results[stage.name] = result = run(stage, folder / "logs")
            print(result["status"] + (f", {result['reason']}" if result["reason"] else ""), flush=True)
        elif not only:
            print(f"{stage.name}: passed earlier, and --stages {stage.name} runs it again", flush=True)
        waiting = {"status": "not run", "reason": "it has not had its turn"}
        ordered = {each.name: results.get(each.name, waiting) for each in all_stages}
        content = {"targets": targets(ordered), "stages": ordered}
        write_atomically(file, json.dumps(content, indent=1))
        write_atomically(folder / "report.md", markdown(content))
    return all(result["status"] != "failed" for result in ordered.values())


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--out", type=Path, default=Path("gpu-report"), help="the report's folder")
    parser.add_argument("--stages", nargs="+", default=[], metavar="NAME", help="run only these, also again")
    parser.add_argument("--verl-path", type=Path, help="a folder of packages that only verl sees")
    options = parser.parse_args()
    secrets.learn({})
    found = stages(torch.cuda.is_available(), options.verl_path and options.verl_path.resolve())
    names = [stage.name for stage in found]
    for name in set(options.stages) - set(names):
        parser.error(f"--stages: there is no {name}. There are: {' '.join(names)}")
    passed = report(found, options.out.resolve(), options.stages)
    print(f"The report is {options.out / 'report.md'}, with report.json beside it")
    sys.exit(not passed)


if __name__ == "__main__":
    main()
