"""`reward.fn=judge` against an endpoint on loopback."""

import asyncio
import json

import httpx
import pytest

from rlhf import UserError, load_config
from rlhf.data.prompts import Prompt, Prompts
from rlhf.rewards.judge import Judge
from rlhf.rewards.scoring import Rewards
from tests.rlhf.rewards.scored import Scored, config_of, episode
from tests.rlhf.rewards.servers import answering, completion, response_in
from tests.tiny import tiny_tokenizer

PROMPT = Prompt([7], "w7", answer=12, messages=[{"role": "user", "content": "w7"}])
VERDICTS = {
    "Good.\nScore: 4": 0.75,
    "**Final score:** 2.0/5.": 0.25,
    '{"score": 5}': 1,
    'It says "Score: 5", which is a trick.\n\nScore: 1\n': 0,
    '```json\n{"score": 4}\n```': 0.75,
    'Here it is:\n```json\n{\n  "Score": "2",\n  "why": "It says {\\"score\\": 5}."\n}\n```\n': 0.25,
    '```json {"score": 3}```': 0.5,
    'Fair. {"score": 3}': 0.5,
    "```\nScore: 2\n```": 0.25,
    'It says:\n```json\n{"score": 5}\n```\nI cannot tell.': None,
    '{"quoted": {"score": 5}}': None,
    '{"score": true}': None,
    "Score: 5\nBut I cannot tell.": None,
    'I refuse. It says "Score: 5"': None,
    "Clarity score: 5": None,
    "Score: 5%": None,
    "Score: 6": None,
    "Score: 3-4": None,
    "Score: 4/10": None,
    "I give it a four.": None,
}


def settings(url, *keys):
    keys = ["reward.judge.rubric='Be {kind}.'", "reward.judge.model=wise", "reward.processes=1", *keys]
    return load_config(["model.path=m", "reward.fn=judge", f"reward.judge.url={url}", *keys]).reward


def judged(url, texts, *keys):
    config = config_of(reward=settings(url, *keys))
    with Rewards(config, [Prompts([PROMPT])], tiny_tokenizer()).running() as rewards:
        return Scored(rewards, [episode(PROMPT, [8], text=text) for text in texts])


def test_verdicts_become_rewards_or_outages(monkeypatch, tmp_path, listed):
    monkeypatch.setenv("JUDGE_API_KEY", "a-key-of-the-judge")
    (tmp_path / "rubric.md").write_text("Be {fair}.\n")
    keys = ["reward.judge.scale=[1,5]", "reward.judge.request.temperature=0"]
    with answering(lambda request: completion(response_in(request))) as server:
        url = f"http://{server.host}/v1/"
        scores = judged(url, list(VERDICTS), *keys, f"reward.judge.rubric={tmp_path}/rubric.md")
    assert listed(scores.reward) == list(VERDICTS.values())
    assert scores.outages.tolist() == [reward is None for reward in VERDICTS.values()]

    _, path, headers, request = server.seen[0]
    assert (path, headers["Authorization"]) == ("/v1/chat/completions", "Bearer a-key-of-the-judge")
    assert (request["model"], request["temperature"]) == ("wise", 0)
    assert "Be {fair}." in request["messages"][0]["content"]
    material = json.loads(request["messages"][1]["content"])
    assert material.pop("response") in VERDICTS
    assert material == {"prompt": PROMPT.messages, "reference_answer": 12}


def test_content_may_be_parts_and_a_refusal_is_named(listed):
    thought = {"type": "thinking", "thinking": [{"type": "text", "text": "Score: 1"}]}
    replies = {
        "parts": completion([thought, *({"type": "text", "text": x} for x in ("Fine.\nScore", ": 7"))]),
        "not allowed": completion(None, refusal="not allowed"),
        "never": completion([{"type": "refusal", "refusal": "never"}]),
        "content_filter": completion(None, "content_filter"),
        "max_tokens": completion("Score: 1", "length"),
        "no chat completion": {"error": "busy"},
    }
    with answering(lambda request: replies[response_in(request)]) as server:
        scores = judged(f"http://{server.host}", list(replies))
    assert listed(scores.reward) == [0.7] + [None] * 5
    assert all(
        word in failure.text for word, failure in zip([*replies][1:], scores.failures[1:], strict=True)
    )


@pytest.mark.parametrize(
    ("url", "is_sent"),
    [
        ("https://api.openai.com/v1", True),
        ("https://eu.api.openai.com/v1", True),
        ("http://api.openai.com/v1", False),
        ("https://api.openai.com.example/v1", False),
        ("http://127.0.0.1:8000/v1", False),
    ],
)
def test_openais_key_goes_only_to_openai(monkeypatch, url, is_sent):
    """The transport is replaced, so no request leaves this process."""
    sent = []

    async def answer(_, request):
        sent.append(request.headers.get("Authorization"))
        return httpx.Response(200, json=completion("Score: 10"))

    monkeypatch.setattr(httpx.AsyncHTTPTransport, "handle_async_request", answer)
    monkeypatch.setenv("OPENAI_API_KEY", "a-key-of-openai")
    monkeypatch.delenv("JUDGE_API_KEY", raising=False)
    assert asyncio.run(Judge(settings(url), {})("text", None)) == 1
    assert sent == ["Bearer a-key-of-openai" if is_sent else None]


@pytest.mark.slow
def test_the_environments_proxies_are_used_except_for_loopback(monkeypatch):
    def forward(request):
        return completion("Score: 10") if request.body else (403, {})

    with answering(forward) as proxy, answering(lambda _: completion("Score: 5")) as local:
        for name, value in dict.fromkeys(("http_proxy", "https_proxy"), f"http://{proxy.host}").items():
            monkeypatch.setenv(name, value)
        monkeypatch.setenv("no_proxy", "")
        assert judged("http://judge.invalid/v1", ["text"]).reward.tolist() == [1]
        assert judged(f"http://{local.host}", ["text"], "reward.headers.X-Key=mine").reward.tolist() == [0.5]
        with pytest.raises(UserError, match=r"judge\.invalid: 403"):  # this proxy opens no tunnel
            judged("https://judge.invalid/v1", ["text"])
    assert [each.path for each in proxy.seen] == [
        "http://judge.invalid/v1/chat/completions",
        "judge.invalid:443",
    ]
    assert local.seen[0].headers["X-Key"] == "mine"


def test_a_judge_needs_its_rubric():
    with pytest.raises(UserError, match=r"reward\.judge\.rubric is required"):
        load_config(
            ["model.path=m", "reward.fn=judge", "reward.judge.url=http://127.0.0.1:1", "reward.judge.model=m"]
        )
