"""A stand-in for the Hugging Face hub, which serves folders as the commits of any repository."""

import hashlib
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from models.files import storage

REASON = "Access to this model is restricted."


class Hub(BaseHTTPRequestHandler):
    """Like many mirrors, it has no route for a repository's tree. Anybody may list a gated model's files."""

    def do_GET(self):
        server, path = self.server, self.path.partition("?")[0]
        revision, _, file = path.partition("/resolve/" if "/resolve/" in path else "/revision/")[2].partition(
            "/"
        )
        commit = server.branches.get(revision or "main", revision)
        files = storage.files_in(server.commits[commit]) if commit in server.commits else {}
        status, headers, body = 200, {"X-Repo-Commit": commit}, b""
        if server.refusal:
            status = server.refusal
        elif not files or "/tree/" in path or (file and file not in files):
            status, headers = 404, {"X-Error-Code": "EntryNotFound" if files else "RevisionNotFound"}
        elif not file:
            listed = [{"rfilename": name} for name in files]
            body = json.dumps({"id": "owner/model", "sha": commit, "siblings": listed}).encode()
        elif server.is_gated:
            status, headers = 401, {"X-Error-Code": "GatedRepo", "X-Error-Message": REASON}
        else:
            headers["ETag"] = hashlib.sha1(body := files[file].read_bytes()).hexdigest()
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@contextmanager
def serving_hub(commits, address=("127.0.0.1", 0)):
    """`commits` has a folder for each. `main` is the first."""
    with ThreadingHTTPServer(address, Hub) as server:
        server.commits, server.branches, server.is_gated = commits, {"main": next(iter(commits))}, False
        server.refusal = None  # the status of every answer
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
