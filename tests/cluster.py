"""Two Ray nodes on loopback, shared by the tests, and the `rlhf` command run against them."""

import json
import os
import shlex
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

from tests import forks
from tests.forks import ROOT

MAIN = ROOT / "rlhf" / "__main__.py"
NODE_CPUS = 4


class Cluster:
    def __init__(self):
        self._forks = forks.server()
        self._folder, self.environment = self._forks.folder, dict(self._forks.environment)
        (command := self._folder / "bin" / "rlhf").parent.mkdir()
        command.write_text(f'#!/bin/sh\nexec {shlex.join(self._forks.python)} "{MAIN}" "$@"\n')
        command.chmod(0o755)
        self.environment["PATH"] = f"{command.parent}{os.pathsep}{self.environment['PATH']}"
        self._nodes = subprocess.Popen(
            [sys.executable, "-m", "tests.cluster", self._folder],
            env=self.environment | {"REPORTER_UPDATE_INTERVAL_MS": "600000"},  # nobody reads the reports
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        self.address, self.dashboard = json.loads(self._nodes.stdout.readline())

    def close(self):
        self._nodes.communicate(timeout=60)

    def replace_second_node(self):
        """Kill it, with all that runs there, and start another."""
        print(file=self._nodes.stdin, flush=True)
        assert self._nodes.stdout.readline()

    def start(self, *arguments, script=MAIN, cwd=None, variables=None):
        return subprocess.Popen(
            [*self._forks.python, script, *map(str, arguments)],
            env=self.environment | {"RAY_ADDRESS": self.address} | (variables or {}),
            cwd=cwd or self._folder,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )

    def run(self, *arguments, status=0, **options):
        """The output of `rlhf ARGUMENTS`."""
        return finish(self.start(*arguments, **options), status)

    def run_as_nccl_would(self, *arguments):
        """The same, and it fails if the workers' collectives are not such as NCCL would take."""
        from tests import collectives

        with tempfile.TemporaryDirectory() as records:
            output = self.run(*arguments, variables={collectives.VARIABLE: records})
            collectives.check(records)
        return output

    def for_scripts(self):
        """An environment in which a shell script's `rlhf` is the one that `start` runs."""
        return self.environment | {"RAY_ADDRESS": self.address}

    def workers(self):
        """The processes that hold a model."""
        found = []
        for process in psutil.Process(self._forks.process.pid).children():
            with suppress(OSError):
                if Path(f"/proc/{process.pid}/fd/1").readlink().match("logs/worker_*.log"):
                    found.append(process)
        return found


def finish(process, status=0):
    try:
        output, _ = process.communicate(timeout=400)
    finally:
        process.kill()
    assert process.returncode == status, output
    return output


def wait_until(condition, seconds=120, pause_s=0.05):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(pause_s)
    return result


def _host_nodes(folder):
    import ray.cluster_utils

    forks.fork_rays_workers(folder)
    node = {"num_cpus": NODE_CPUS, "dashboard_agent_listen_port": 0, "include_log_monitor": False}
    cluster = ray.cluster_utils.Cluster()
    quick = {
        "enable_worker_prestart": False,
        "health_check_period_ms": 1000,
        "health_check_initial_delay_ms": 0,
    }
    try:
        head = {"include_dashboard": True, "dashboard_host": "127.0.0.1", "dashboard_port": 0}
        cluster.add_node(**node, **head, no_monitor=True, _system_config=quick)
        second = cluster.add_node(**node)
        print(json.dumps([cluster.address, f"http://{cluster.webui_url}"]), flush=True)
        for _ in sys.stdin:
            cluster.remove_node(second, allow_graceful=False)
            second = cluster.add_node(**node)
            print("replaced", flush=True)
    finally:
        cluster.shutdown()


if __name__ == "__main__":
    _host_nodes(Path(sys.argv[1]))
