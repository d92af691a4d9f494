"""`python -m tests.hosts [PYTEST ARGUMENT...]` runs this folder's tests inside namespaces of their own.

The outer namespace has no link to this machine's network, and all its processes end with it.
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from tests.hosts.network import MODEL, MODEL_VARIABLE, NAMESPACES


def main():
    if missing := [name for name in ("unshare", "nsenter", "ip") if not shutil.which(name)]:
        print(f"Skipped: {missing[0]} is not installed. It comes with util-linux or iproute2.")
        return 0
    outer = ["unshare", *([] if os.geteuid() == 0 else ["--map-root-user"]), *NAMESPACES]
    trial = subprocess.run([*outer, "ip", "link", "add", "type", "veth"], capture_output=True, text=True)
    if trial.returncode:
        print(f"Skipped: this machine forbids the namespaces that play the hosts: {trial.stderr.strip()}")
        return 0

    from models.files.source import locate

    model = {MODEL_VARIABLE: str(locate(MODEL, "model.path"))}  # while the hub can be reached
    tests = [sys.executable, "-m", "pytest", Path(__file__).parent, *sys.argv[1:]]
    # The first process of a namespace must collect the orphans, which a shell does.
    return subprocess.call([*outer, "sh", "-c", '"$@"; exit', "sh", *tests], env=os.environ | model)


sys.exit(main())
