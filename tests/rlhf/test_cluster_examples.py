"""The files in `examples/clusters/`. Small scripts play Slurm's commands, Ray and the controller."""

import os
import signal
import subprocess
import sys
from contextlib import suppress

import psutil
import pytest
import yaml

from rlhf import load_config
from rlhf.packages import ROOT
from tests.cluster import finish, wait_until

EXAMPLES = ROOT / "examples"
# It takes a moment to save, as the real one does.
CONTROLLER = f"""#!{sys.executable}
import pathlib, signal, sys, time
if sys.argv[2].isdigit():
    sys.exit(int(sys.argv[2]))
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
pathlib.Path("started").touch()
signal.sigwait([signal.SIGTERM])
time.sleep(0.2)
if not signal.sigpending():
    print("saved")
sys.exit(143)
"""


@pytest.fixture
def sbatch(tmp_path):
    programs = {"ray": "#!/bin/sh", "srun": "#!/bin/sh", "scontrol": '#!/bin/sh\necho "$@"'}
    for name, text in (programs | {"python": "#!/bin/sh", "rlhf": CONTROLLER}).items():
        (tmp_path / name).write_text(text + "\n")
        (tmp_path / name).chmod(0o755)
    job = {"SLURM_JOB_ID": "7", "SLURM_JOB_NUM_NODES": "2", "SLURM_GPUS_ON_NODE": "8", "SLURMD_NODENAME": "a"}
    started = []

    def start(argument):
        started.append(
            subprocess.Popen(
                ["bash", EXAMPLES / "clusters/slurm.sh", argument],
                env=job | {"PATH": f"{tmp_path}{os.pathsep}{os.environ['PATH']}"},
                cwd=tmp_path,
                stdout=subprocess.PIPE,
                text=True,
                process_group=0,
            )
        )
        return started[-1]

    yield start
    for each in started:
        if each.poll() is None:
            with suppress(ProcessLookupError):
                os.killpg(each.pid, signal.SIGKILL)


def once_it_waits(job, folder):
    """The script sets its traps after it has started the controller, and sleeps only after that."""
    wait_until((folder / "started").exists)
    wait_until(lambda: psutil.Process(job.pid).status() == psutil.STATUS_SLEEPING)
    return job


def test_the_time_limits_warning_saves_and_then_requeues(sbatch, tmp_path):
    text = (EXAMPLES / "clusters/slurm.sh").read_text()
    assert "\n#SBATCH --time=" in text and "\n#SBATCH --signal=B:USR1@" in text
    job = once_it_waits(sbatch("run.steps=9"), tmp_path)
    job.send_signal(signal.SIGUSR1)
    assert finish(job, 143) == "saved\nrequeue 7\n"


def test_a_cancelled_job_is_signalled_only_once_and_is_not_requeued(sbatch, tmp_path):
    job = once_it_waits(sbatch("run.steps=9"), tmp_path)
    os.killpg(job.pid, signal.SIGTERM)
    assert finish(job, 143) == "saved\n"


@pytest.mark.parametrize("status", [0, 2])
def test_a_run_that_ends_by_itself_is_not_requeued(status, sbatch):
    assert finish(sbatch(str(status)), status) == ""


def test_the_rayjobs_command_loads_and_its_pods_have_the_gpus_and_the_token():
    job = yaml.safe_load((EXAMPLES / "clusters/rayjob.yaml").read_text())["spec"]
    _, _, _, _, _, name, *overrides = job["entrypoint"].split()
    config = load_config(overrides, name=name, folder=str(EXAMPLES))
    head, (group,) = job["rayClusterSpec"]["headGroupSpec"], job["rayClusterSpec"]["workerGroupSpecs"]
    containers = [each["template"]["spec"]["containers"][0] for each in (head, group)]
    assert (
        config.cluster.workers == group["replicas"] * containers[1]["resources"]["limits"]["nvidia.com/gpu"]
    )
    assert all("HF_TOKEN" in [variable["name"] for variable in each["env"]] for each in containers)
    assert job["backoffLimit"] > 0
