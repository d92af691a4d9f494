"""A gated model, on a hub that a loopback server plays."""

import json
import os
import subprocess
import sys
from http.server import BaseHTTPRequestHandler
from pathlib import Path

from tests.rlhf.rewards.test_remote import serving

REASON = "Access to model owner/gated is restricted."


class GatedHub(BaseHTTPRequestHandler):
    """As the real one does, it lists a gated model's files to anybody, and refuses their content."""

    def do_GET(self):
        info = {"id": "owner/gated", "sha": "0" * 40, "siblings": [{"rfilename": "config.json"}]}
        tree = [{"type": "file", "path": "config.json", "size": 2, "oid": "1" * 40}]
        body = json.dumps(tree if "/tree/" in self.path else info).encode()
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def do_HEAD(self):
        self.send_response(401)
        self.send_header("X-Error-Code", "GatedRepo")
        self.send_header("X-Error-Message", REASON)
        self.end_headers()


def test_the_refusal_has_the_hubs_reason_and_the_cure(tmp_path):
    """In a new process, since the hub's client reads its address on import."""
    code = "from models.files.source import locate; locate('owner/gated', 'model.path')"
    with serving(GatedHub) as hub:
        variables = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
        variables |= {"HF_ENDPOINT": f"http://{hub.host}", "HF_HOME": str(tmp_path), "no_proxy": "127.0.0.1"}
        variables |= {"HF_HUB_DISABLE_TELEMETRY": "1"}
        ended = subprocess.run(
            [sys.executable, "-c", code],
            env=variables,
            cwd=Path(__file__).parents[2],
            capture_output=True,
            text=True,
        )
    message = ended.stderr.splitlines()[-1]
    assert message.startswith("models.errors.UserError: model.path: owner/gated")
    assert REASON in message and "ask for access on its page, and set HF_TOKEN" in message
