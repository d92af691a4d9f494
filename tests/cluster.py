"""Two Ray nodes on loopback, shared by the tests, and the `rlhf` command run against them."""

import json
import os
import secrets
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

ROOT = Path(__file__).resolve().parents[1]
FORKS, MAIN = ROOT / "tests" / "forks.py", ROOT / "rlhf" / "__main__.py"
NODE_CPUS = 4


class Cluster:
    def __init__(self, folder):
        from workers.cluster.connection import private_environment

        self._folder, self._socket = folder, str(folder / "forks")
        caches = {"HF_HOME": os.environ.get("HF_HOME", str(Path.home() / ".cache" / "huggingface"))}
        path = {
            "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
            "PYTHONPATH": str(ROOT),
        }
        # What the libraries read on import, and so must have in the server.
        early = {"CUDA_VISIBLE_DEVICES": "-1", "VLLM_NO_USAGE_STATS": "1", "VLLM_LOGGING_LEVEL": "WARNING"}
        early |= {"TRANSFORMERS_VERBOSITY": "error", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
        early |= {"RAY_TMPDIR": str(folder), "RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex()}
        self.environment = os.environ | private_environment(folder) | caches | path | early
        self._server = self._helper(FORKS, self._socket)
        self._nodes = self._helper("-m", "tests.cluster", folder)
        self.address, self.dashboard = json.loads(self._nodes.stdout.readline())

    def _helper(self, *arguments):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        return subprocess.Popen([sys.executable, *arguments], env=self.environment, **pipes)

    def close(self):
        for helper in self._nodes, self._server:
            helper.communicate(timeout=60)

    def replace_second_node(self):
        """Kill it, with all that runs there, and start another."""
        print(file=self._nodes.stdin, flush=True)
        assert self._nodes.stdout.readline()

    def start(self, *arguments, script=MAIN, cwd=None, variables=None):
        return subprocess.Popen(
            [sys.executable, FORKS, self._socket, script, *map(str, arguments)],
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
        (command := self._folder / "bin" / "rlhf").parent.mkdir(exist_ok=True)
        command.write_text(f'#!/bin/sh\nexec "{sys.executable}" "{FORKS}" {self._socket} "{MAIN}" "$@"\n')
        command.chmod(0o755)
        path = f"{command.parent}{os.pathsep}{self.environment['PATH']}"
        return self.environment | {"RAY_ADDRESS": self.address, "PATH": path}

    def workers(self):
        """The processes that hold a model."""
        found = []
        for process in psutil.Process(self._server.pid).children():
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


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.05)
    return result


def _host_nodes(folder):
    import ray.cluster_utils

    real = Path(ray.__file__).parent / "_private" / "workers" / "default_worker.py"
    command = [sys.executable, str(FORKS), str(folder / "forks"), str(real)]
    (worker := folder / "worker.py").write_text(
        f"import os, sys\nos.execv(sys.executable, {command} + sys.argv[1:])"
    )
    node = {"num_cpus": NODE_CPUS, "worker_path": str(worker), "dashboard_agent_listen_port": 0}
    cluster = ray.cluster_utils.Cluster()
    quick = {
        "enable_worker_prestart": False,
        "health_check_period_ms": 1000,
        "health_check_initial_delay_ms": 0,
    }
    try:
        head = {"include_dashboard": True, "dashboard_host": "127.0.0.1", "dashboard_port": 0}
        cluster.add_node(**node, **head, _system_config=quick)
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
