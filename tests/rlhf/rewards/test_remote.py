"""The HTTP contract, against a loopback server that also fails and stalls."""

import asyncio
import json
import runpy
import socket
import time
from collections import Counter
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from types import SimpleNamespace

import pytest

from models.errors import UserError
from rlhf.packages import ROOT
from rlhf.plugins import outages, pool
from rlhf.plugins.outages import Unavailable
from tests.cluster import wait_until
from tests.rlhf.rewards.servers import answering, serving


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


def test_passing_faults_are_retried_and_lasting_ones_are_outages(judge, listed):
    requests = {"503 429 200": 3, "hang-up cut 200": 3, "404": 1, "307": 1, "html": 1}
    with serving(Moody) as server:
        rows = [{"prompt": "w6", "answer": moods} for moods in requests]
        url = f"http://me:secret@{server.host}/secret?key=secret"
        scores = judge(None, rows, fn=url, on_failure="lowest")(*["w7"] * 5, group=[*range(5)])
    assert listed(scores.reward) == [5, 5, None, None, None]
    assert scores.outages.tolist() == [False] * 2 + [True] * 3
    assert Counter(request["labels"][0] for *_, request in server.seen) == requests
    assert server.host in scores.first_error and "secret" not in scores.first_error


def test_a_server_that_stays_down_is_given_up_and_tried_again_in_the_next_step(judge, monkeypatch):
    monkeypatch.setattr(pool, "GIVE_UP_AFTER", 2)
    is_up = iter([True])
    with answering(lambda _: {"rewards": [3]} if next(is_up, False) else (503, {})) as server:
        score = judge(None, [{"prompt": "w6"}] * 50, fn=f"http://{server.host}", retry_s=0.3, concurrency=1)
        scores = score(*["w7"] * 50, group=[*range(50)])
        assert scores.outages.tolist() == [False] + [True] * 49 and len(server.seen) < 20
        is_up = iter([True])
        assert score("w7").reward.tolist() == [3]


def test_all_requests_wait_as_long_as_one_was_asked_to(judge):
    def answer(request):
        if request is server.seen[0]:
            return 429, {}, {"Retry-After": "1"}
        wait_until(lambda: (log := Path("rewards.log")).exists() and "429" in log.read_text())
        return {"rewards": [3]}

    with answering(answer) as server:
        score = judge(None, [{"prompt": "w6"}] * 3, fn=f"http://{server.host}", concurrency=2)
        assert score(*["w7"] * 3, group=[0, 1, 2]).reward.tolist() == [3] * 3
    refused, _, *later = (request.time for request in server.seen)
    assert len(later) == 2 and min(later) - refused >= 1


def test_retry_after_may_be_a_date():
    headers = [formatdate(time.time() + 60, usegmt=True), "7", "soon", ""]
    assert list(map(outages.seconds_in, headers)) == pytest.approx([60, 7, 0, 0], abs=2)


def test_each_server_gets_its_own_headers(judge):
    with answering(lambda _: {"rewards": [1]}) as first, answering(lambda _: {"rewards": [1]}) as second:
        urls = [f"http://{first.host}", f"http://{second.host}"]
        judge(fn=urls, headers=[{"X-Key": "one"}, {}])("w7")
        with pytest.raises(UserError, match=r"reward\.headers"):
            judge(fn=urls, headers={"X-Key": "whose"})
        with pytest.raises(UserError, match=r"reward\.headers: X-Key"):
            judge(fn=urls[0], headers={"X-Key": "two\nlines"})
    assert [request.headers.get("X-Key") for request in first.seen + second.seen] == ["one", None]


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


def test_a_500_costs_its_own_request_only_if_the_server_answers_others(judge, listed):
    def answer(request):
        is_down = 2 <= len(server.seen) <= 3  # for the first `w8` and for the repeated `w7`
        return (500, {}) if is_down or "w9" in request.body["query"][0] else {"rewards": [3]}

    with answering(answer) as server:
        score = judge(None, [{"prompt": "w6"}] * 4, fn=f"http://{server.host}", concurrency=1, retry_s=600)
        scores = score("w7", "w8", "w9", "w10", group=[0, 1, 2, 3])
    assert listed(scores.reward) == [3, 3, None, 3] and scores.outages.tolist() == [False, False, True, False]


def test_a_500_that_asks_for_a_retry_is_the_servers_fault(judge):
    def answer(request):
        return (500, {}, {"Retry-After": "0"}) if len(server.seen) == 2 else {"rewards": [3]}

    with answering(answer) as server:
        score = judge(None, [{"prompt": "w6"}] * 2, fn=f"http://{server.host}", concurrency=1, retry_s=600)
        assert score("w7", "w8", group=[0, 1]).reward.tolist() == [3, 3]
    assert [request.body["query"][0][-2:] for request in server.seen] == ["w7", "w8", "w8"]


def test_a_request_that_stalls_is_made_again(judge):
    with serving(Moody) as server:
        rows = [{"prompt": "w6", "answer": "stall 200"}]
        assert judge(None, rows, fn=f"http://{server.host}", timeout_s=0.5)("w7").reward.tolist() == [5]


def test_a_slow_first_attempt_does_not_use_up_the_retries(monkeypatch):
    spent_s = []
    monkeypatch.setattr(outages, "time", SimpleNamespace(monotonic=lambda: time.monotonic() + sum(spent_s)))

    async def request():
        if not spent_s:
            spent_s.append(600)
            raise Unavailable("no reply")
        return 5

    assert asyncio.run(outages.Host().ask(request, retry_s=60)) == 5
