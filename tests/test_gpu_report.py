"""`make gpu-report`: its stages, its targets, and the whole command on a CPU. No time is judged here."""

import json
import os
import shlex
import subprocess
import sys

import psutil
import pytest

from benchmarks import gpu_report
from benchmarks.gpu_findings import targets
from benchmarks.gpu_report import Stage
from rlhf import secrets
from tests import forks
from tests.cluster import wait_until


def stages_in(folder):
    return json.loads((folder / "report.json").read_text())["stages"]


def test_it_goes_on_past_a_failure_and_resumes_with_what_has_not_passed(tmp_path):
    turns, mended = tmp_path / "turns", tmp_path / "mended"
    note = f"print(__import__('sys').argv[1], file=open({str(turns)!r}, 'a'))"
    stages = [
        Stage("first", ["-c", f"{note}; open({str(mended)!r})", "first"]),
        Stage("second", ["-c", f"{note}; print('```its log')", "second"]),
        Stage("third", ["-c", note, "third"], absent="it is not installed"),
    ]
    assert not gpu_report.report(stages, tmp_path, only=[])
    assert [each["status"] for each in stages_in(tmp_path).values()] == ["failed", "passed", "not run"]
    assert "FileNotFoundError" in (tmp_path / "report.md").read_text()

    mended.touch()
    assert gpu_report.report(stages, tmp_path, only=[])
    assert "````\n```its log\n````" in (tmp_path / "report.md").read_text()
    assert gpu_report.report(stages, tmp_path, only=["second"])
    assert turns.read_text().split() == ["first", "second", "first", "second"]


@pytest.mark.slow
def test_a_stage_that_overruns_is_ended_with_its_children(tmp_path):
    code = "import os; os.system('sleep 600 & echo $!; wait')"
    for limit_s in 0.5, 5, 50:  # the first in which it gets as far as starting the child
        if (result := gpu_report.run(Stage("slow", ["-S", "-c", code]), tmp_path, limit_s))["log"]:
            break
    assert (result["status"], result["reason"]) == ("failed", f"it took more than {limit_s} s")

    def has_ended():
        try:
            return psutil.Process(int(result["log"])).status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    wait_until(has_ended)


def test_a_stage_is_offline_and_its_log_holds_no_token(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_made_up_for_this_test")
    monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
    secrets.learn({})
    code = "import os; from huggingface_hub import constants as hub; "
    code += "print(hub.HF_HUB_OFFLINE, os.environ['HF_TOKEN'])"
    assert gpu_report.run(Stage("talk", ["-c", code]), tmp_path)["log"] == "True ***\n"
    assert (tmp_path / "talk.log").read_text() == "True ***\n"


def test_targets_compare_tokens_per_second_and_leave_open_what_was_not_measured():
    def stage(workload, system, speed):
        result = {"tokens/s": speed, "sampler gap": 0.03}
        return {"figures": {"workload": workload, "results": {system: result}}}

    measured = [("yardstick", "rlhf", 60), ("yardstick", "trl", 20), ("yardstick", "verl", 40)]
    measured += [("short", "rlhf", 9), ("short", "trl", 10)]
    stages = {f"{each[0]}-{each[1]}": stage(*each) for each in measured} | {"short-verl": {"figures": None}}
    found = [(each["measured"], each["met"]) for each in targets(stages)]
    assert found == [(3, True), (1.5, False), (0.9, False), (None, None), (0.03, False)]


@pytest.mark.slow
def test_the_command_runs_on_a_cpu(tmp_path):
    """Its stages, and the runs that they start, are forks too."""
    forked, python = shlex.join(forks.server().python), tmp_path / "python"
    python.write_text(f'#!/bin/sh\n[ "$1" = -m ] && exec {forked} "$@"\nexec "{sys.executable}" "$@"\n')
    python.chmod(0o755)
    environment = forks.server().environment | {forks.EXECUTABLE: str(python)}
    command = [python, "-m", "benchmarks.gpu_report", "--out", tmp_path]
    ended = subprocess.run(command, cwd=gpu_report.ROOT, env=environment)
    text, stages = (tmp_path / "report.md").read_text(), stages_in(tmp_path)
    assert ended.returncode == 0, text
    assert {"machine", "learn", "tiny-rlhf"} <= {
        name for name in stages if stages[name]["status"] == "passed"
    }
    assert stages["test-kernels"] == {"status": "not run", "reason": "there is no usable GPU"}
    assert stages["machine"]["figures"]["cores"] == len(os.sched_getaffinity(0))
    learned = stages["learn"]["figures"]
    assert learned["last reward"] > learned["first reward"] + 0.2 and learned["sampler gap"] < 1e-4
    assert "| tiny | rlhf | " in text and stages["learn"]["log"].strip() in text
