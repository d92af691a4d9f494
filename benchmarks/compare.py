"""This system and its peers on one workload and one device, as a table and as JSON.

    python -m benchmarks.compare yardstick --systems rlhf trl verl --json result.json

The peers must be importable. The first step warms up and is left out.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from statistics import fmean
from typing import Any

import psutil
from rich.console import Console
from rich.table import Table

from benchmarks import memory
from benchmarks.systems import PHASES, SYSTEMS, CannotRun, Step
from benchmarks.workloads import WORKLOADS, Workload

PEAK_TFLOPS = {"H100": 989, "H200": 989, "A100": 312}  # dense bfloat16, of the SXM cards
OFFLINE = {
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
}


def measure(name: str, options: argparse.Namespace, folder: Path) -> dict[str, Any]:
    system, workload = SYSTEMS[name], WORKLOADS[options.workload]
    command, environment = system.launch(options.workload, folder, options.steps)
    if not find_spec(system.package):
        raise CannotRun(f"{system.package} is not installed")
    if name == "verl" and options.verl_path:
        environment["PYTHONPATH"] += f"{os.pathsep}{options.verl_path.resolve()}"
    elif name == "verl" and not find_spec("flash_attn"):
        raise CannotRun(
            "it needs the flash-attn package; install that, or name a folder with it as --verl-path"
        )
    command += [change.partition(":")[2] for change in options.set if change.startswith(f"{name}:")]
    log, peak, seen = folder / f"{name}.log", 0, set()
    deadline = time.monotonic() + options.minutes * 60
    with log.open("w") as output:
        process = subprocess.Popen(
            command, env=os.environ | OFFLINE | environment, stdout=output, stderr=output
        )

    def lines() -> list[str]:
        return (folder / system.log).read_text().split("\n")[:-1] if (folder / system.log).exists() else []

    try:  # it is ended after its last step, ahead of any checkpoint
        while process.poll() is None and time.monotonic() < deadline and len(lines()) < options.steps:
            seen.update(memory.family(process.pid))
            peak = max(peak, memory.used_bytes(process.pid))
            time.sleep(0.5)
    finally:
        process.kill()
        process.wait()
        for each in psutil.wait_procs(seen, timeout=5)[1]:  # those that do not follow it by themselves
            with suppress(psutil.Error):
                each.kill()
    steps = [system.read(json.loads(line), workload) for line in lines()]
    if len(steps) < 2:
        raise CannotRun(f"it ended after {len(steps)} step(s):\n{log.read_text(errors='replace')[-3000:]}")
    return summary(steps[1:], workload, options.peak_tflops) | {"peak GiB": peak / 2**30, "steps": steps}


def summary(steps: list[Step], workload: Workload, peak_tflops: float | None) -> dict[str, float]:
    mean = {key: fmean(step[key] for step in steps) for key in steps[0]}
    tokens = mean["prompt_tokens"] + mean["response_tokens"]
    forward = workload.flops(mean["prompt_tokens"], mean["response_tokens"]) / 1e12
    trained = 3 * forward
    whole = trained + 2 * forward  # with generation and the reference
    if workload.algorithm == "ppo":
        critic = (
            forward
            - 2e-12 * mean["response_tokens"] * workload.config.hidden_size * workload.config.vocab_size
        )
        trained, whole = trained + 3 * critic, whole + 4 * critic
    result = {"steps timed": len(steps), "s a step": mean["step"], "tokens a step": tokens}
    result |= {"tokens/s": tokens / mean["step"]} | {
        f"{phase} s": mean[phase] for phase in PHASES if phase in mean
    }
    result["training TFLOP/s"] = trained / mean["train"]
    if "worker_gib" in mean:
        result["GiB gained since step 2"] = steps[-1]["worker_gib"] - steps[0]["worker_gib"]
        result["sampler gap"] = max(step["gap"] for step in steps)
    return result | ({"MFU %": 100 * whole / mean["step"] / peak_tflops} if peak_tflops else {})


def show(title: str, results: dict[str, dict[str, Any]]) -> None:
    table = Table("", *results, title=title)
    for key in {key: None for result in results.values() for key in result if key != "steps"}:
        cells = [result.get(key) for result in results.values()]
        table.add_row(key, *("" if x is None else f"{x:,.0f}" if x >= 1000 else f"{x:.3g}" for x in cells))
    Console().print(table)


def _prepare(name: str, folder: Path) -> str:
    """In a process of its own, which takes its GPU memory with it. Returns the device's name."""
    command = [sys.executable, "-m", "benchmarks.prepare", name, folder]
    return subprocess.check_output(command, text=True).splitlines()[-1]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("--systems", nargs="+", choices=SYSTEMS, default=["rlhf"])
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument(
        "--minutes", type=float, default=8, help="a system is stopped then, and its steps so far count"
    )
    parser.add_argument(
        "--set", action="append", default=[], metavar="SYSTEM:KEY=VALUE", help="one of its own settings"
    )
    parser.add_argument("--verl-path", type=Path, help="a folder of packages that only verl sees")
    parser.add_argument("--peak-tflops", type=float, help=f"for MFU; known for {', '.join(PEAK_TFLOPS)}")
    parser.add_argument("--json", type=Path, help="where the JSON goes; by default it is printed")
    parser.add_argument("--keep", type=Path, help="a new folder for the workload and the logs")
    options = parser.parse_args()
    for change in options.set:
        if change.partition(":")[0] not in options.systems:
            parser.error(f"--set {change}: begin it with one of --systems and a colon")

    results, absent = {}, {}
    with tempfile.TemporaryDirectory() as temporary:
        folder = (options.keep or Path(temporary) / "workload").resolve()
        folder.mkdir(parents=True)
        device = _prepare(options.workload, folder)
        options.peak_tflops = options.peak_tflops or next(
            (x for card, x in PEAK_TFLOPS.items() if card in device), None
        )
        for name in options.systems:
            try:
                results[name] = measure(name, options, folder)
            except CannotRun as reason:
                absent[name] = str(reason)
                print(f"{name} was not measured: {reason}", file=sys.stderr)
    for name in results.keys() - {"rlhf"} if "rlhf" in results else ():
        results[name]["rlhf is faster by"] = results["rlhf"]["tokens/s"] / results[name]["tokens/s"]
    show(f"{options.workload} on {device}", results)
    text = json.dumps(
        {"workload": options.workload, "device": device, "results": results, "not_measured": absent}
    )
    options.json.write_text(text) if options.json else print(text)
    sys.exit(bool(absent))


if __name__ == "__main__":
    main()
