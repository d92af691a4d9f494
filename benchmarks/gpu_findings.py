"""What the stages of `make gpu-report` show, as targets and as Markdown."""

import json
import re
from typing import Any

MAX_GAP = 0.02
# On one H100: a workload, a peer, and how many times its tokens/s we mean to reach.
_RATIOS = (("yardstick", "trl", 3), ("yardstick", "verl", 2), ("short", "trl", 1), ("short", "verl", 1))


def _speeds(stages: dict[str, dict[str, Any]]) -> dict[tuple[str, str], dict[str, Any]]:
    """What `benchmarks.compare` has measured, by workload and system."""
    reports = [each.get("figures") or {} for each in stages.values()]
    return {
        (each["workload"], system): result
        for each in reports
        for system, result in each.get("results", {}).items()
    }


def targets(stages: dict[str, dict[str, Any]]) -> list[dict[str, Any]]:
    """Each target with what was `measured` and whether it is `met`; both are None without the figures."""

    speeds = _speeds(stages)

    def figure(workload: str, system: str, name: str) -> float | None:
        return speeds.get((workload, system), {}).get(name)

    rows = []
    for workload, peer, least in _RATIOS:
        ours, theirs = figure(workload, "rlhf", "tokens/s"), figure(workload, peer, "tokens/s")
        ratio = ours / theirs if ours and theirs else None
        target = f"{workload}: at least {least} times {peer}'s tokens/s"
        rows.append({"target": target, "measured": ratio, "met": ratio and ratio >= least})
    gap = figure("yardstick", "rlhf", "sampler gap")
    met = None if gap is None else gap < MAX_GAP
    return [*rows, {"target": f"yardstick: a sampler gap under {MAX_GAP}", "measured": gap, "met": met}]


def markdown(report: dict[str, Any]) -> str:
    lines = ["# GPU report", "", "| stage | result | seconds | |", "|---|---|---|---|"]
    for name, each in report["stages"].items():
        lines.append(f"| {name} | {each['status']} | {each.get('seconds', '')} | {each['reason'] or ''} |")
    lines += ["", "| workload | system | tokens/s | s a step |", "|---|---|---|---|"]
    for (workload, system), each in _speeds(report["stages"]).items():
        lines.append(f"| {workload} | {system} | {each['tokens/s']:,.0f} | {each['s a step']:.3g} |")
    lines += ["", "| target, on one H100 | measured | met |", "|---|---|---|"]
    for each in report["targets"]:
        measured = "not measured" if each["measured"] is None else f"{each['measured']:.3g}"
        lines.append(
            f"| {each['target']} | {measured} | {({True: 'yes', False: 'no'}).get(each['met'], '')} |"
        )
    for name, each in report["stages"].items():
        if "log" in each:
            figures = [_fenced(json.dumps(each["figures"]))] if each["figures"] else []
            lines += ["", f"## {name}", "", f"At commit {each['commit']}.", *figures, _fenced(each["log"])]
    return "\n".join(lines) + "\n"


def _fenced(text: str) -> str:
    """The fence is longer than any in the text, so a log stays text."""
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}\n{text.strip()}\n{fence}"
