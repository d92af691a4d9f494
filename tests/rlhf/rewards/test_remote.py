"""The HTTP contract, against a loopback server that also fails and stalls."""

import json
import runpy
import socket
import threading
from collections import Counter
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from models.errors import UserError
from rlhf.packages import ROOT


@contextmanager
def serving(handler):
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        server.seen, server.over = [], threading.Event()
        server.host = f"127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield server
        finally:
            server.over.set()
            server.shutdown()


class Moody(BaseHTTPRequestHandler):
    """Does what the row's answer says: its first word on the first request, and so on."""

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        moods = request["labels"][0].split()
        mood = moods[min(sum(request == seen for *_, seen in self.server.seen), len(moods) - 1)]
        self.server.seen.append((self.path, self.headers["Authorization"], request))
        if mood == "stall":
            self.server.over.wait()
        elif mood != "hang-up":
            reply = {"rewards": [len(query) for query in request["query"]], "extra_logs": {"load": 0.5}}
            body = b"<html>" if mood == "html" else json.dumps(reply).encode()
            self.send_response(int(mood) if mood.isdigit() else 200)
            self.send_header("Location", "/elsewhere")
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body[:5] if mood == "cut" else body)


def test_the_request_and_the_reply(judge, listed):
    with serving(Moody) as server:
        scores = judge(fn=f"http://me:pw@{server.host}/get_reward?v=1")("w7 </s>", "w8")
    request = {"query": ["w6 w7 </s>", "w6 w8"], "prompts": ["w6", "w6"], "labels": ["w7", "w7"]}
    assert server.seen == [("/get_reward?v=1", "Basic bWU6cHc=", request)]
    assert {name: listed(values) for name, values in scores.parts.items()} == {
        "url": [10, 5],
        "url/load": [0.5, 0.5],
    }


def test_passing_faults_are_retried_and_lasting_ones_counted(judge, listed):
    requests = {
        "503 429 200": 3,
        "stall 200": 2,
        "hang-up cut 200": 3,
        "500": 4,
        "stall": 4,
        "404": 1,
        "307": 1,
        "html": 1,
    }
    with serving(Moody) as server:
        rows = [{"prompt": "w6", "answer": moods} for moods in requests]
        score = judge(
            None, rows, fn=f"http://me:secret@{server.host}/?key=secret", timeout_s=0.5, concurrency=4
        )
        scores = score(*["w7"] * len(rows), group=list(range(len(rows))))
    assert listed(scores.reward) == [5, 5, 5, None, None, None, None, None]
    assert Counter(request["labels"][0] for *_, request in server.seen) == requests
    assert server.host in scores.first_error and "secret" not in scores.first_error


def test_an_absent_server_is_refused_on_entering(judge):
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        with pytest.raises(UserError, match="cannot connect"):
            judge(fn=f"http://127.0.0.1:{reserved.getsockname()[1]}")


@pytest.mark.parametrize("url", ["http://", "http://127.0.0.1:port/"])
def test_a_malformed_url_is_refused(judge, url):
    with pytest.raises(UserError, match="malformed"):
        judge(fn=url)


def test_the_example_server(judge):
    with serving(runpy.run_path(str(ROOT / "examples/rewards/server.py"))["Handler"]) as server:
        assert judge(fn=f"http://{server.host}/get_reward")("w7", "w8").reward.tolist() == [1, 0]
