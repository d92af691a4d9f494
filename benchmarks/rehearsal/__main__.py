"""Estimates of one rank's step on an H100, and what a GPU would refuse in it. No GPU is needed.

    python -m benchmarks.rehearsal yardstick
    python -m benchmarks.rehearsal 32-turns
    python -m benchmarks.rehearsal 70b --tp 8 --pp 4 --rank 0
    python -m benchmarks.rehearsal 30b-moe --ep 8 --workers 16 --engine-tp 2 --fullest 2

The product's own GPU branches run at full size on torch's meta device. Seconds are a roofline, without kernel
launches, communication or copies to the host. The peak is that of live tensors, and `reserved` that of
torch's segments. Generation is not covered.
"""

import argparse
import sys

from rich.console import Console
from rich.table import Table

from benchmarks.rehearsal.step import Rehearsal, Scene
from benchmarks.rehearsal.workloads import REHEARSED
from workers.settings import ParallelSettings

GIB = 2**30


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("workload", choices=REHEARSED)
    for name, default in {
        "tp": 1,
        "pp": 1,
        "ep": 1,
        "rank": 0,
        "workers": None,
        "engine-tp": None,
        "fullest": None,
    }.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    options = parser.parse_args()
    layout = ParallelSettings(tp=options.tp, pp=options.pp, ep=options.ep)
    more = {name: getattr(options, name) for name in ("workers", "engine_tp", "fullest")}
    scene = Scene(REHEARSED[options.workload], layout, options.rank, **more)
    if not 0 <= options.rank < scene.size:
        parser.error(f"--rank must be from 0 to {scene.size - 1}")
    outcome = Rehearsal().play(scene)

    heads = ("phase", "TFLOP", "GB moved", "roofline s", "peak GiB", "reserved GiB", "planned GiB")
    table = Table(*heads, title=f"Estimates, not measurements: {options.workload}, rank {options.rank}")
    for phase, cost in outcome.costs.items():
        planned = f"{outcome.planned[phase] / GIB:.1f}" if phase in outcome.planned else ""
        work = f"{cost.flops / 1e12:.0f}", f"{cost.moved.total() / 1e9:.0f}", f"{cost.seconds:.2f}"
        table.add_row(phase, *work, f"{cost.peak / GIB:.1f}", f"{cost.reserved / GIB:.1f}", planned)
    Console().print(table)
    chosen = outcome.settings.parallel
    print(
        f"micro_tokens={outcome.settings.micro_tokens} recompute={chosen.recompute} offload={chosen.offload}"
    )
    print(f"Host: {outcome.pinned / GIB:.1f} GiB pinned, of {outcome.planned_host / GIB:.1f} planned in all")
    for finding, count in outcome.findings.items():
        print(f"{count} x {finding}")
    sys.exit(bool(outcome.findings))


if __name__ == "__main__":
    main()
