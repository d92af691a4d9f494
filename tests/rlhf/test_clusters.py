"""Submitted jobs, too few resources, and the private Ray."""

import ipaddress
import os
import shutil
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from benchmarks import chaos
from tests import forks
from tests.cluster import NODE_CPUS, finish, wait_until
from tests.runs import REWARD, assert_same_steps, assert_same_weights
from tests.tiny import read_jsonl
from workers.cluster.environment import FIXED

pytestmark = pytest.mark.slow


def users_repository(folder, task, package):
    """With a `models` and a `workers` of its own, which the reward function needs."""
    (folder / "models").mkdir(parents=True)
    if package:
        (folder / "models/__init__.py").touch()
    (folder / "models/judge.py").write_text(REWARD)
    (folder / "workers.py").write_text("MINE = True\n")
    (folder / "reward.py").write_text("from workers import MINE\nfrom models.judge import compute_score\n")
    shutil.copy(dict(each.split("=") for each in task)["data.train"], folder / "prompts.jsonl")
    return [*task, "reward.fn=reward.py", "data.train=prompts.jsonl"]


def submit(cluster, folder, *arguments):
    command = ["ray", "job", "submit", "--address", cluster.dashboard, "--working-dir", ".", "--"]
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return subprocess.Popen([*command, *arguments], cwd=folder, env=cluster.environment, **streams)


def test_a_job_runs_on_two_nodes_from_its_working_directory(cluster, task, unbroken, tmp_path):
    overrides = users_repository(tmp_path / "repository", task, package=False)
    overrides += ["cluster.workers=6", "parallel.tp=2", "run.steps=1"]
    assert NODE_CPUS < 6
    job = submit(cluster, tmp_path / "repository", "rlhf", "train", *overrides, f"run.dir={tmp_path}/run")
    assert "succeeded" in finish(job)
    assert_same_steps(tmp_path / "run", unbroken, 1)
    job = submit(cluster, tmp_path / "repository", "rlhf", "train", *overrides)
    assert "error: run.dir" in finish(job, 1)


def test_too_few_resources_end_the_run_with_the_amounts(cluster, task, tmp_path):
    given = ["train", *task, f"run.dir={tmp_path}", "cluster.wait_s=0"]
    assert "CPUs: 9 needed, 8 free of 8" in cluster.run(*given, "cluster.workers=9", status=2)
    assert "error: cluster.workers" in cluster.run(*given, "cluster.workers=null", status=2)


def test_storage_that_a_node_cannot_see_is_named(tmp_path, monkeypatch):
    from models.errors import UserError
    from workers.cluster import process

    monkeypatch.setattr(process, "_STORAGE_WAIT_S", 0.1)
    monkeypatch.setattr(process.Seat, "here", lambda: process.Seat("id", (), "far", "127.0.0.2"))
    with pytest.raises(UserError, match=rf"run.dir: .*far \(127.0.0.2\).*{tmp_path}"):
        process.open_log(tmp_path / "marker", 0)


def test_a_private_ray_stays_on_loopback_and_is_gone_afterwards(task, unbroken, tmp_path):
    """As a user runs it: a new interpreter, with their own packages first on the path."""
    overrides = users_repository(tmp_path, task, package=True)
    plain = {name: value for name, value in os.environ.items() if name not in FIXED}
    controller = subprocess.Popen(
        [Path(sys.executable).with_name("rlhf"), "train", *overrides, "run.dir=run", "run.steps=100000"],
        cwd=tmp_path,
        env=plain | {"PYTHONPATH": str(tmp_path)},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    )
    family, addresses = set(), set()

    def watch_until_step_2():
        assert controller.poll() is None, controller.stdout.read()
        family.update(
            psutil.Process(controller.pid).children(recursive=True), [psutil.Process(controller.pid)]
        )
        for process in family:
            with suppress(psutil.Error):
                addresses.update(
                    end.ip for each in process.net_connections() for end in (each.laddr, each.raddr) if end
                )
        return (tmp_path / "run/samples/step_2.jsonl").exists()

    try:
        wait_until(watch_until_step_2, 300, pause_s=0.2)
    finally:
        os.killpg(controller.pid, signal.SIGINT)  # a terminal sends Ctrl-C to the whole process group
    output = finish(controller, 130)
    _, alive = psutil.wait_procs(family, 20)
    assert not [each.cmdline() for each in alive if each.status() != "zombie"]

    assert len(family) > 4
    assert {ipaddress.ip_address(each.removeprefix("::ffff:")).is_loopback for each in addresses} == {True}
    ours, theirs = (read_jsonl(run / "samples/step_1.jsonl") for run in (tmp_path / "run", unbroken))
    assert [row["reward"] for row in ours] == [row["reward"] for row in theirs]
    assert "Traceback" not in output
    assert len(list((tmp_path / "run/checkpoints").glob("step_*"))) == 1


def test_a_private_ray_is_started_again_when_its_own_processes_die(cluster, task, tmp_path):
    """The chaos benchmark in short, on forks. Only the third launch is short enough to finish."""
    (tmp_path / "reward.py").write_text(chaos.REWARD)
    run, command, lengths = tmp_path / "run", ["train", *task, f"reward.fn={tmp_path}/reward.py"], []
    program = "import os; os.setsid(); print(os.getpid(), flush=True); import rlhf.__main__"

    def start():
        lengths.append(10_000 if len(lengths) < 2 else (run / "metrics.jsonl").read_text().count("\n") + 1)
        controller = subprocess.Popen(
            [*forks.server().python, "-c", program, *command, *chaos.settings(lengths[-1]), f"run.dir={run}"],
            env=cluster.environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )
        return chaos.Attempt(controller, int(controller.stdout.readline()))

    chaos.chaos(start, run, ["a killed GCS", "a killed raylet", "a closed terminal", "SIGKILL"], seed=0)
    cluster.run(*command, f"run.steps={lengths[-1]}", f"run.dir={tmp_path}/unbroken")
    assert_same_weights(run / "model", tmp_path / "unbroken/model")


def test_a_driver_starts_one_private_ray_after_another_under_uv_run_and_outlives_its_raylet_under_nohup():
    """Ray caches its token for the process, while each private Ray has its own.

    Ray's notice of the raylet's death comes at a moment of its own, so the program also makes one at once.
    """
    program = (
        "import ray, ray._private.runtime_env.uv_runtime_env_hook as uv\n"
        "uv._get_uv_run_cmdline, uv.hook = lambda: ['uv', 'run', 'rlhf'], lambda _: exit('uploading')\n"
        "from workers.cluster.connection import ClusterSettings, connect\n"
        "for is_last in False, True:\n"
        "    with connect(ClusterSettings(), workers=1) as cluster:\n"
        "        print(ray.cluster_resources()['CPU'])\n"
        "        notice = {'lines': ['Raylet is terminated.'], 'pid': 'raylet', 'is_err': False}\n"
        "        ray._private.worker.print_to_stdstream(notice, ignore_prefix=False)\n"
        "        if is_last:\n"
        "            cluster.own_processes['raylet'].kill()\n"
        "            cluster.own_processes['raylet'].wait()\n"
    )
    orphaned = os.environ | {"RAY_RAYLET_PID": str(2**22)}  # above any process id, so Ray sees no live parent
    done = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True, timeout=200, env=orphaned
    )
    assert (done.returncode, done.stdout.split(), done.stderr) == (0, ["1.0", "1.0"], "")
