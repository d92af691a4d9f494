"""The script that a SandboxFusion server runs for each command. It is sent as text, and suits Python 3.8.

The server keeps nothing between requests, so the sandbox's files come and go as an archive.
"""

import base64
import contextlib
import json
import os
import signal
import subprocess
import tarfile
import tempfile
from pathlib import Path

STARTED = "started"


def main() -> None:
    here = Path.cwd()
    request, work = json.loads((here / "request.json").read_text()), here / "work"
    work.mkdir()
    subprocess.run(["tar", "-xf", "files.tar", "-C", "work"], check=True)
    print(STARTED, flush=True)
    env = {"PATH": os.environ["PATH"], "HOME": str(work), **request["env"]}
    blocks = request["disk_bytes"] // 512
    argv = ["/bin/sh", "-c", f'ulimit -f {blocks} 2>&-; exec "$@"', "sh", *request["argv"]]
    with tempfile.TemporaryFile() as stdout, tempfile.TemporaryFile() as stderr:
        process = subprocess.Popen(
            argv, cwd=work, env=env, stdout=stdout, stderr=stderr, start_new_session=True
        )
        limit = None
        try:
            process.wait(request["timeout_s"])
        except subprocess.TimeoutExpired:
            limit = "time"
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        outputs = [os.pread(file.fileno(), request["output_bytes"] + 1, 0) for file in (stdout, stderr)]
    with tarfile.open(here / "after.tar", "w") as archive:
        archive.add(work, ".")
    if (here / "after.tar").stat().st_size > request["disk_bytes"]:
        (here / "after.tar").unlink()
        limit = limit or "disk"
    encoded = [base64.b64encode(each).decode() for each in outputs]
    (here / "result.json").write_text(json.dumps([process.wait(), *encoded, limit, str(here)]))


if __name__ == "__main__":
    main()
