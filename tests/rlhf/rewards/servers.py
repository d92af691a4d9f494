"""Servers on loopback whose replies a function gives."""

import json
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple


class Request(NamedTuple):
    time: float
    path: str
    headers: dict
    body: dict


class Server(ThreadingHTTPServer):
    request_queue_size = 128


@contextmanager
def serving(handler, port=0):
    with Server(("127.0.0.1", port), handler) as server:
        server.seen, server.over = [], threading.Event()
        server.host = f"127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield server
        finally:
            server.over.set()
            server.shutdown()


def answering(answer, port=0):
    """`answer(request)` gives the reply as JSON, or its status, its JSON and perhaps its headers."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "null")
            self.server.seen.append(request := Request(time.monotonic(), self.path, dict(self.headers), body))
            result = answer(request)
            status, reply, headers = (*result, {})[:3] if isinstance(result, tuple) else (200, result, {})
            self.send_response(status)
            for name, value in headers.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(json.dumps(reply).encode())

        do_CONNECT = do_POST

        def log_message(self, *_):
            pass

    return serving(Handler, port)


def response_in(request):
    """The text that a judge is asked to grade."""
    return json.loads(request.body["messages"][1]["content"])["response"]


def completion(content, finish_reason="stop", **more):
    return {"choices": [{"message": {"content": content, **more}, "finish_reason": finish_reason}]}


class RateLimit:
    """Wraps an `answer`: a token bucket, which refuses with 429 and no `Retry-After`, at least once."""

    def __init__(self, answer, per_second, burst):
        self._answer, self._per_second, self._burst = answer, per_second, burst
        self._tokens, self._at, self._lock, self.refused = burst, time.monotonic(), threading.Lock(), 0

    def __call__(self, request):
        with self._lock:
            before, self._at = self._at, time.monotonic()
            self._tokens = min(self._burst, self._tokens + (self._at - before) * self._per_second)
            if self._tokens < 1 or not self.refused:
                self.refused += 1
                return 429, {"error": f"too many requests to {request.path} with {request.headers}"}
            self._tokens -= 1
        return self._answer(request)
