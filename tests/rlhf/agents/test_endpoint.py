"""The endpoint and its Chat Completions API, with a script as the model."""

import json
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from urllib.parse import urlsplit

import httpx
import openai
import pytest

from rlhf.agents.endpoint import server as endpoint
from tests.rlhf.agents.loops import user
from tests.rlhf.agents.scripts import CHATML, END, byte_tokenizer, scripted_chat

TOKENIZER = byte_tokenizer(CHATML + "{{ mood }}{{ reasoning_effort }}")
ASKED = [user("Where?")]


def create(chat, **request):
    http = httpx.Client(trust_env=False)
    client = openai.OpenAI(base_url=chat.base_url, api_key="-", max_retries=0, http_client=http)
    return client.chat.completions.create(model="any", messages=ASKED, **request)


@pytest.mark.parametrize("stream", [False, True])
def test_a_reply_may_take_longer_than_the_clients_timeout(monkeypatch, stream):
    """The client keeps hearing from the server, and reads past that to the reply."""
    monkeypatch.setattr(endpoint, "KEEP_ALIVE_S", 0.02)
    url = f"{scripted_chat(TOKENIZER, [END], delay_s=3600).base_url}/chat/completions"
    body = {"messages": ASKED, "stream": stream}
    with httpx.stream("POST", url, json=body, timeout=60, trust_env=False) as waiting:
        assert len(list(islice(waiting.iter_raw(), 5))) == 5

    chat = scripted_chat(TOKENIZER, ["Here" + END], delay_s=0.1)
    reply = create(chat, stream=stream)
    said = next(iter(reply)).choices[0].delta if stream else reply.choices[0].message
    assert said.content == "Here" and len(chat.asks) == 1


def test_template_variables_reach_the_template():
    chat = scripted_chat(TOKENIZER, [END])
    create(chat, reasoning_effort="low", extra_body={"chat_template_kwargs": {"mood": "calm "}})
    assert TOKENIZER.decode(chat.asks[0].context).endswith("assistant\ncalm low")


@pytest.mark.parametrize("stop", ["!?", ["never", "!?"]])
def test_a_stop_string_is_left_out_of_the_text_and_is_trained(stop):
    chat = scripted_chat(TOKENIZER, ["Here!?"])
    (choice,) = create(chat, stop=stop).choices
    assert (choice.message.content, choice.finish_reason) == ("Here", "stop")
    assert TOKENIZER.decode(chat.history.calls[0].turn.sampled) == "Here!?"


def calling(arguments):
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": arguments}}
    return [*ASKED, {"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": "1"}]


REFUSED = {
    "huge arguments": (lambda: {"messages": calling(json.dumps({"a": "x" * 10**7}))}, "messages"),
    "deep arguments": (lambda: {"messages": calling("[" * 600 + "]" * 600)}, "arguments"),
    "a long first call": (lambda: {"messages": [user("x" * 3_900_000)]}, "data.max_prompt_tokens"),
    "a huge body": (lambda: {"user": "x" * (33 << 20)}, "32 MiB"),
    "huge tools": (lambda: {"tools": [{"description": "x" * 10**7}]}, "tools"),
    "huge stops": (lambda: {"stop": ["x"] * 10**5}, "stop"),
    "calls": (lambda: {"messages": [{"role": "assistant", "tool_calls": 3}]}, "tool_calls"),
    "an option": (lambda: {"chat_template_kwargs": {"chat_template": "x"}}, "chat_template_kwargs"),
}
for field in "messages", "tools", "stop", "stream", "stream_options", "chat_template_kwargs", "model":
    REFUSED[field] = (lambda field=field: {field: 3}), field
REFUSED["max_tokens"] = (lambda: {"max_tokens": []}), "max_tokens"


@pytest.mark.parametrize("name", REFUSED)
def test_a_bad_request_is_refused_by_its_field_before_anything_is_sampled(name):
    chat, (fields, named) = scripted_chat(TOKENIZER, []), REFUSED[name]
    body = {"messages": ASKED, "stream": True} | fields()
    response = httpx.post(f"{chat.base_url}/chat/completions", json=body, trust_env=False, timeout=60)
    assert response.status_code == 400 and named in response.json()["error"]["message"]
    assert not chat.asks


@pytest.mark.parametrize("body", [b"[]", b"{", b"\xff", b"[" * 100_000])
def test_a_body_that_is_no_object_is_refused(body):
    url = f"{scripted_chat(TOKENIZER, []).base_url}/chat/completions"
    assert httpx.post(url, content=body, timeout=60, trust_env=False).status_code == 400


def test_many_connections_wait_while_the_server_is_busy():
    is_busy, may_go_on = threading.Event(), threading.Event()

    async def block(chat):
        is_busy.set()
        may_go_on.wait(60)

    chat = scripted_chat(TOKENIZER, ["x" + END], server=endpoint.Endpoint(block))
    url = urlsplit(chat.base_url)
    with ThreadPoolExecutor(1) as thread:
        reply = thread.submit(create, chat)
        assert is_busy.wait(60)
        try:
            for _ in range(300):
                socket.create_connection((url.hostname, url.port), timeout=5).close()
        finally:
            may_go_on.set()
    assert reply.result().choices[0].message.content == "x"
