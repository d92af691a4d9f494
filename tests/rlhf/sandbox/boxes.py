"""Running commands in a sandbox from a plain test, and stand-ins for what lies outside one."""

import asyncio
import json
import os
import subprocess
import sys
import tempfile
import threading
from base64 import b64decode, b64encode
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import psutil
import pytest

import rlhf
from rlhf.config.sandbox import SandboxSettings
from rlhf.sandbox.box import working_backend


def require(backend):
    """Skips a back end that this kernel lacks. If it lacks both, `auto` fails the test."""
    working_backend(SandboxSettings())
    try:
        return working_backend(SandboxSettings(backend=backend))
    except rlhf.UserError as error:
        pytest.skip(str(error))


def run(command, stdin="", **options):
    async def main():
        async with rlhf.Sandbox(**options) as box:
            return await box.run(command, stdin)

    return asyncio.run(main())


def python(program):
    return ["python", "-S", "-c", program]


def processes_with(marker):
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            found += [process] if process.pid != os.getpid() and marker in " ".join(process.cmdline()) else []
    return found


@contextmanager
def fusion_server():
    """SandboxFusion's `/run_code` for Python, which confines nothing. It first gives its `failures`."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            assert (self.path, request["language"]) == ("/run_code", "python")
            status, reply = server.failures.pop(0) if server.failures else (200, _run_code(request))
            self.send_response(status)
            self.end_headers()
            self.wfile.write(json.dumps(reply).encode())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.url, server.failures = f"http://127.0.0.1:{server.server_port}", []
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        yield server
        server.shutdown()


def _run_code(request):
    with tempfile.TemporaryDirectory() as folder:
        for name, content in request["files"].items():
            Path(folder, name).write_bytes(b64decode(content))
        Path(folder, "code.py").write_text(request["code"])
        ran = subprocess.run(
            [sys.executable, "-I", "-S", "code.py"],
            input=request["stdin"],
            cwd=folder,
            capture_output=True,
            text=True,
            timeout=request["run_timeout"],
        )
        paths = {name: Path(folder, name) for name in request["fetch_files"]}
        files = {
            name: b64encode(path.read_bytes()).decode() for name, path in paths.items() if path.is_file()
        }
    result = {"status": "Finished", "return_code": ran.returncode, "stdout": ran.stdout, "stderr": ran.stderr}
    status = "Failed" if ran.returncode else "Success"
    return {"status": status, "message": "", "compile_result": None, "run_result": result, "files": files}
