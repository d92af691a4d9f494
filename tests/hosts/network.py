"""Three hosts on one bridge, each with its own network, name, processes, home and temporary folder."""

import os
import re
import secrets
import shlex
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil

from tests.cluster import ROOT, wait_until

MODEL, MODEL_VARIABLE = "HuggingFaceTB/SmolLM2-135M-Instruct", "HOSTS_MODEL"
NAMESPACES = ["--net", "--mount", "--uts", "--pid", "--fork", "--kill-child", "--mount-proc"]
OUTSIDE = "10.77.0.254"  # the tests' own address, where S3 and the hub are served
SHARED = "/tmp/shared"  # the one folder that all hosts have


def manuals_commands():
    """The command for the head and that for any other host."""
    return re.findall(r"^(ray start .*?)(?: +#.*)?$", (ROOT / "docs/clusters.md").read_text(), re.MULTILINE)


def ip(line):
    subprocess.run(["ip", *line.split()], check=True)


class Host:
    def __init__(self, name, address, folder, shared):
        self.name, self.address, self.tmp = name, address, folder / name
        self._shared, self._starts = shared, 0
        (self.tmp / "home").mkdir(parents=True)
        (self.tmp / "home/ray_bootstrap_config.yaml").write_text("{}")  # or Ray asks for cloud metadata
        # As on Debian and Ubuntu, the host's own name is a loopback address.
        (self.tmp / "hosts").write_text(f"127.0.0.1 localhost\n127.0.1.1 {name}\n")
        self.boot()

    def boot(self):
        # The checkout and Python stay in sight, should they lie in the machine's /tmp.
        kept = {str(each): str(each) for each in (ROOT, sys.prefix, sys.base_prefix)} | {SHARED: self._shared}
        script = ["set -e", f"hostname {self.name}", "mount -t tmpfs shm /dev/shm"]
        for target, source in kept.items():
            if Path(target).is_relative_to("/tmp"):
                (inside := self.tmp / Path(target).relative_to("/tmp")).mkdir(parents=True, exist_ok=True)
                script.append(shlex.join(["mount", "--bind", str(source), str(inside)]))
        script += [shlex.join(["mount", "--rbind", str(self.tmp), "/tmp"])]
        script += ["mount --bind /tmp/hosts /etc/hosts", "echo ready", "sleep infinity & wait"]
        self._unshare = subprocess.Popen(
            ["unshare", *NAMESPACES, "sh", "-c", "\n".join(script)], stdout=subprocess.PIPE
        )
        assert self._unshare.stdout.readline() == b"ready\n"
        (self._first,) = psutil.Process(self._unshare.pid).children()
        self._starts += 1
        self._link = f"{self.name}-{self._starts}"
        ip(f"link add {self._link} up master hosts type veth peer name eth0 netns {self._first.pid}")
        self.run(f"ip link set lo up && ip addr add {self.address}/24 dev eth0 && ip link set eth0 up")

    def run(self, command, variables=None):
        inside = ["nsenter", "--target", str(self._first.pid), "--net", "--mount", "--uts", "--pid"]
        own = {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}", "HOME": "/tmp/home"}
        with (log := self.tmp / "commands.log").open("a") as output:  # a daemon would hold a pipe open
            status = subprocess.call(
                [*inside, "sh", "-c", f"cd && {command}"],
                env=own | (variables or {}),
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                timeout=120,
            )
        assert status == 0, log.read_text()

    def runs(self, title):
        """Whether a process of this host has this in its command line."""
        for process in self._first.children(recursive=True) if self._first.is_running() else ():
            with suppress(psutil.Error):
                if title in " ".join(process.cmdline()):
                    return True
        return False

    def kill(self):
        """As when it loses its power: its peers are told nothing."""
        ip(f"link delete {self._link}")
        self._first.kill()
        self._unshare.wait()

    def connect(self, is_connected):
        """While it is cut off, packets vanish in both directions."""
        ip(f"link set {self._link} {'master hosts' if is_connected else 'nomaster'}")


class Network:
    """Ray runs on all the hosts, and gives each one worker."""

    def __init__(self, folder):
        assert [
            name for name in psutil.net_if_addrs() if name != "lo" and psutil.net_if_stats()[name].isup
        ] == []
        for line in "link set lo up", "link add hosts up type bridge", f"addr add {OUTSIDE}/24 dev hosts":
            ip(line)
        self.shared = folder / "shared"
        self.shared.mkdir()
        names = enumerate(("alder", "birch", "cedar"), 1)
        self.hosts = [Host(name, f"10.77.0.{at}", folder, self.shared) for at, name in names]
        self.head = self.hosts[0]
        self.variables = {
            **{"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex()},
            **{"RAY_USAGE_STATS_ENABLED": "0", "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:1"},
            **{"PYTHONPATH": str(ROOT), "OMP_WAIT_POLICY": "PASSIVE", "HEAD": self.head.address},
        }

    def start_ray(self):
        """On the hosts that lack it."""
        for host in self.hosts:
            if not host.runs("sleep infinity"):
                host.boot()
            if not host.runs("raylet/raylet"):
                command = manuals_commands()[host is not self.head]
                host.run(f"{command} --num-cpus=1", self.variables | {"ADDRESS": host.address})
        wait_until(lambda: not any(host.runs("ray::Worker") for host in self.hosts))

    def submit(self, folder, *arguments):
        """From outside the cluster, as from a laptop."""
        job = ["job", "submit", "--address", f"http://{self.head.address}:8265", "--working-dir", ".", "--"]
        return subprocess.Popen(
            [Path(sys.executable).with_name("ray"), *job, "rlhf", "train", *arguments],
            cwd=folder,
            env=self.variables | {"HOME": str(self.head.tmp / "home"), "PYTHONUNBUFFERED": "1"},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
