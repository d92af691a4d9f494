"""The headers that a reward server is sent, and the `Retry-After` that it answers with."""

import time
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler

import pytest

from rlhf.rewards.remote import BACK_OFF_S, MAX_RETRY_AFTER_S, retry_after_s
from tests.rlhf.rewards.test_remote import serving

PAUSE_S = 1


class Limited(BaseHTTPRequestHandler):
    """Asks its first caller to wait."""

    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        self.server.seen.append((time.monotonic(), self.headers["X-Api-Key"]))
        body = b'{"rewards": [3]}'
        self.send_response(429 if len(self.server.seen) == 1 else 200)
        self.send_header("Retry-After", str(PAUSE_S))
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


def test_every_attempt_has_the_headers_and_waits_as_long_as_it_was_asked_to(judge):
    with serving(Limited) as server:
        scores = judge(fn=f"http://{server.host}", headers={"X-Api-Key": "mine"})("w7")
    times, keys = zip(*server.seen, strict=True)
    assert scores.reward.tolist() == [3] and keys == ("mine", "mine")
    assert times[1] - times[0] >= PAUSE_S > BACK_OFF_S[0]


def test_retry_after_may_be_a_date_and_is_bounded():
    assert retry_after_s(formatdate(time.time() + 60, usegmt=True)) == pytest.approx(60, abs=5)
    assert [retry_after_s(each) for each in ("7", "86400", "soon", "")] == [7, MAX_RETRY_AFTER_S, 0, 0]
