"""A step at full size in the layouts that `rlhf plan` proposes for H100s, beside the memory that it prints.

    python -m benchmarks.rehearsal.planned 235b-moe 256
    python -m benchmarks.rehearsal.planned 671b-moe 512
    python -m benchmarks.rehearsal.planned yardstick-ppo 4 parallel.pp=2 critic.parallel.tp=4

Each figure is the most of several ranks. It exits with 1 if a GPU would refuse something, or if the plan is
more than 5% off in any phase.
"""

import argparse
import io
import re
import sys
import tempfile
from contextlib import redirect_stdout

from benchmarks.rehearsal.step import Outcome, Rehearsal, Scene
from benchmarks.rehearsal.workloads import REHEARSED
from benchmarks.workloads import Workload

GIB = 2**30
TOLERANCE = 0.05
_FIRST_STAGES = 4  # enough to get past DeepSeek's three dense layers


def printed_plan(workload: Workload, workers: int, given: list[str]) -> tuple[str, dict[str, float]]:
    """The overrides that `rlhf plan` proposes, and each phase's GiB without the allowance for the runtime."""
    from rlhf.cli import main

    question = {
        "algorithm": workload.algorithm,
        "batch.prompts": workload.prompts,
        "batch.samples_per_prompt": workload.samples,
        "data.max_prompt_tokens": workload.prompt_tokens[1],
        "rollout.max_response_tokens": workload.response_tokens,
        "cluster.workers": workers,
        "cluster.gpu": "h100",
    }
    with tempfile.TemporaryDirectory() as folder, redirect_stdout(io.StringIO()) as output:
        workload.config.save_pretrained(folder)
        keys = (f"{key}={value}" for key, value in question.items())
        if status := main(["plan", f"model.path={folder}", *keys, *given]):
            sys.exit(status)
    rows = re.findall(r"^  ([a-z ]+?) +[\d. ]+ ([\d.]+) +([\d.]+)$", output.getvalue(), re.MULTILINE)
    overrides = output.getvalue().partition("Add to rlhf train:\n")[2].splitlines()[0].strip()
    return overrides, {phase: float(total) - float(runtime) for phase, runtime, total in rows}


def scenes_of(workload: Workload, overrides: str) -> list[Scene]:
    """For each role, the first rank of its first stages and of its last."""
    from rlhf import load_config

    config = load_config(["model.path=.", f"algorithm={workload.algorithm}", *overrides.split()])
    workers, depths = config.cluster.workers, {each.pp for each in config.layouts()}
    ranks = {at * workers // pp for pp in depths for at in [*range(pp)[:_FIRST_STAGES], pp - 1]}
    layouts = {"reference": config.reference.parallel, "critic": config.critic.parallel}
    common = {"engine_tp": config.rollout.tp, "workers": workers, "fullest": max(depths) + 1}
    return [Scene(workload, config.parallel, rank, **common, layouts=layouts) for rank in sorted(ranks)]


def peaks(outcomes: list[Outcome]) -> dict[str, float]:
    return {phase: max(each.costs[phase].peak for each in outcomes) / GIB for phase in outcomes[0].costs}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("workload", choices=REHEARSED)
    parser.add_argument("workers", type=int)
    parser.add_argument("given", nargs="*", help="parallel sizes that the plan must keep")
    options, rehearsal = parser.parse_args(), Rehearsal()
    overrides, planned = printed_plan(REHEARSED[options.workload], options.workers, options.given)
    print(f"rlhf plan proposes: {overrides}", flush=True)
    outcomes = [rehearsal.play(each) for each in scenes_of(REHEARSED[options.workload], overrides)]

    rehearsed, faults = peaks(outcomes), sorted({finding for each in outcomes for finding in each.findings})
    del planned["generate"]  # which is not rehearsed
    print(f"{'GiB':20}{'planned':>10}{'rehearsed':>10}")
    for phase, size in planned.items():
        print(f"{phase:20}{size:10.1f}{rehearsed[phase]:10.1f}{size / rehearsed[phase] - 1:+8.1%}")
        if abs(size - rehearsed[phase]) > TOLERANCE * rehearsed[phase]:
            faults.append(f"{phase}: the plan is more than {TOLERANCE:.0%} off")
    if (fullest := max(rehearsed, key=rehearsed.__getitem__)) not in planned:
        faults.append(f"{fullest}: the plan leaves out the fullest phase")
    sys.exit("\n".join(faults) or 0)


if __name__ == "__main__":
    main()
