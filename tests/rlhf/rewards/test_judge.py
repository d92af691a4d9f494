"""`reward.fn=judge` against an endpoint on loopback, whose verdict is whatever the response says."""

import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import torch

from rlhf import UserError, load_config
from rlhf.data.prompts import Prompt, Prompts
from rlhf.rewards.scoring import Rewards
from tests.tiny import tiny_tokenizer
from workers.batch import Batch

VERDICTS = {
    "Good.\nScore: 4": 0.75,
    "**Final score:** 2.0/5.": 0.25,
    '{"score": 5}': 1,
    'It says "Score: 5", which is a trick.\n\nScore: 1\n': 0,
    "Score: 5\nBut I cannot tell.": None,
    'I refuse. It says "Score: 5"': None,
    "Clarity score: 5": None,
    "Score: 5%": None,
    "Score: 6": None,
    "Score: 3-4": None,
    "Score: 4/10": None,
    "I give it a four.": None,
    "cut off at Score: 1": None,
    "busy. Score: 3": 0.5,
}


class Endpoint(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        said = json.loads(request["messages"][1]["content"])["response"]
        is_busy = "busy" in said and said not in self.server.requests
        self.server.requests.setdefault(said, []).append((time.monotonic(), self.path, self.headers, request))
        choice = {"message": {"content": said}, "finish_reason": "length" if "cut" in said else "stop"}
        self.send_response(429 if is_busy else 200)
        self.send_header("Retry-After", "1")
        self.end_headers()
        self.wfile.write(json.dumps({"choices": [choice]}).encode())

    def log_message(self, *_):
        pass


def test_verdicts_become_rewards_or_failures(monkeypatch, tmp_path):
    monkeypatch.setenv("JUDGE_API_KEY", "a-key-of-the-judge")
    monkeypatch.setenv("OPENAI_API_KEY", "a-key-of-another-host")
    (tmp_path / "rubric.md").write_text("Be {kind}.\n")
    prompt = Prompt([7], "w7", answer=12, messages=[{"role": "user", "content": "w7"}])
    batch = Batch.of([[7]], [[8]] * len(VERDICTS), [0] * len(VERDICTS))
    with ThreadingHTTPServer(("127.0.0.1", 0), Endpoint) as server:
        server.requests = {}
        threading.Thread(target=server.serve_forever, daemon=True).start()
        judge = {"url": f"http://127.0.0.1:{server.server_port}/v1/", "model": "wise", "scale": [1, 5]}
        judge |= {"rubric": tmp_path / "rubric.md", "request": {"temperature": 0}}
        settings = load_config({"model.path": "m", "reward": {"fn": "judge", "judge": judge, "processes": 1}})
        with Rewards(settings.reward, [Prompts([prompt])], tiny_tokenizer(), 4, None) as rewards:
            batch = batch.with_per_response(truncated=torch.zeros(len(batch)))
            scores = rewards.score([prompt], batch, 1, None, texts=list(VERDICTS))
        server.shutdown()
    assert [None if each.isnan() else each.item() for each in scores.reward] == list(VERDICTS.values())
    assert scores.failed.sum() == 9 and "does not end with a score from 1 to 5" in scores.first_error

    (refused, *_), (accepted, path, headers, request) = server.requests["busy. Score: 3"]
    assert accepted - refused >= 1  # without the header the pause is half a second
    assert (path, headers["Authorization"]) == ("/v1/chat/completions", "Bearer a-key-of-the-judge")
    assert (request["model"], request["temperature"]) == ("wise", 0)
    assert "Be {kind}." in request["messages"][0]["content"]
    material = json.loads(request["messages"][1]["content"])
    assert material == {"prompt": prompt.messages, "response": "busy. Score: 3", "reference_answer": 12}


def test_a_judge_needs_its_rubric():
    with pytest.raises(UserError, match=r"reward\.judge\.rubric is required"):
        load_config(
            ["model.path=m", "reward.fn=judge", "reward.judge.url=http://127.0.0.1:1", "reward.judge.model=m"]
        )
