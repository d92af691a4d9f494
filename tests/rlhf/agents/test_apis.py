"""The Responses and Messages APIs, with the official clients and a script as the model."""

import asyncio
import socket
from contextlib import suppress

import anthropic
import httpx
import openai
import pytest

from rlhf.agents.endpoint import server as endpoint
from tests.rlhf.agents.clients import CLIENTS, QUESTION, REPLIES, SYSTEM, WHO, connected
from tests.rlhf.agents.loops import user
from tests.rlhf.agents.scripts import CHATML, END, byte_tokenizer, call_of, scripted_chat

TOKENIZER = byte_tokenizer(CHATML + "{{ reasoning_effort }}{{ enable_thinking }}")
ASKED = [user(QUESTION)]
CUE = "<|start|>assistant\n"


def chat_of(*replies, **options):
    return scripted_chat(TOKENIZER, replies, **options)


def read(chat, at=-1):
    return TOKENIZER.decode(chat.asks[at].context)


def post(chat, route, body, **options):
    return httpx.post(f"{chat.base_url}/{route}", json=body, timeout=60, trust_env=False, **options)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("agent", CLIENTS)
def test_an_agent_goes_on_from_all_that_the_model_wrote(agent, stream):
    chat = chat_of(*REPLIES)
    assert asyncio.run(agent(chat, stream)) == "In Oslo."
    results = "".join(f"\n<|start|>tool\n{who} is in Oslo{END}" for who in ("Ada", "Bö"))
    assert read(chat) == (
        f"<|start|>system\nfind{END}\n<|start|>system\n{SYSTEM}{END}\n<|start|>user\n{QUESTION}{END}\n"
        f"{CUE}{REPLIES[0]}{results}\n{CUE}"
    )
    assert len(chat.budget.branches) == 1


@pytest.mark.parametrize("agent", CLIENTS)
def test_an_agent_ends_by_itself_at_a_limit_of_the_runs(agent):
    chat = chat_of(*REPLIES, max_turns=1)
    assert asyncio.run(agent(chat, True)) == "" and chat.truncated


@pytest.mark.parametrize("agent", CLIENTS[:2])
def test_a_stream_is_kept_alive(agent, monkeypatch):
    monkeypatch.setattr(endpoint, "KEEP_ALIVE_S", 0.02)
    assert asyncio.run(agent(chat_of("Here" + END, delay_s=0.1), True)) == "Here"


def test_answers_and_events_have_the_types_that_the_clients_declare():
    chat, strict = chat_of(*4 * REPLIES[:1]), {"_strict_response_validation": True}
    for stream in False, True:
        tools = [{"type": "function", "name": "find", "parameters": WHO}]
        create = connected(openai.OpenAI, chat, **strict).responses.create
        answer = create(model="any", input=QUESTION, tools=tools, stream=stream)
        items = (list(answer)[-1].response if stream else answer).output
        assert [each.type for each in items] == ["reasoning", "message", "function_call", "function_call"]
        tools = [{"name": "find", "input_schema": WHO}]
        create = connected(anthropic.Anthropic, chat, **strict).messages.create
        answer = create(model="any", messages=ASKED, tools=tools, max_tokens=500, stream=stream)
        blocks = (
            [x.content_block for x in answer if x.type == "content_block_start"] if stream else answer.content
        )
        assert [each.type for each in blocks] == ["thinking", "text", "tool_use", "tool_use"]


def test_each_api_says_why_a_reply_has_ended():
    chat = chat_of("Here!?", "Here", "Here")
    create = connected(anthropic.Anthropic, chat).messages.create
    stopped = create(model="any", messages=ASKED, max_tokens=9, stop_sequences=["?", "!?"])
    assert (stopped.content[0].text, stopped.stop_reason, stopped.stop_sequence) == (
        "Here",
        "stop_sequence",
        "!?",
    )
    assert create(model="any", messages=ASKED, max_tokens=2).stop_reason == "max_tokens"
    cut = connected(openai.OpenAI, chat).responses.create(model="any", input=QUESTION, max_output_tokens=2)
    assert (cut.output_text, cut.status, cut.usage.output_tokens) == ("He", "incomplete", 2)


def test_tokens_are_counted_without_a_call():
    chat = chat_of()
    expected = len(TOKENIZER.apply_chat_template(ASKED, add_generation_prompt=True)["input_ids"])
    counts = [
        connected(anthropic.Anthropic, chat).beta.messages.count_tokens(model="any", messages=ASKED),
        connected(openai.OpenAI, chat).responses.input_tokens.count(model="any", input=QUESTION),
    ]
    assert [each.input_tokens for each in counts] == [expected, expected] and not chat.asks


def test_a_request_as_codex_sends_it():
    """It has custom tools and namespaces, and sends reasoning back without its content."""
    said = f"<think>Hm</think>{call_of('patch', input='+a')}{call_of('maps.find', who='Ada')}{END}"
    chat = chat_of(said, END)
    tools = [
        {"type": "custom", "name": "patch", "format": {"type": "grammar", "definition": "start: /.+/"}},
        {
            "type": "namespace",
            "name": "maps",
            "tools": [{"type": "function", "name": "find", "parameters": WHO}],
        },
    ]
    given = [{"type": "message", "role": "user", "content": [{"type": "input_text", "text": QUESTION}]}]
    body = {"input": given, "tools": tools, "store": False, "include": ["reasoning.encrypted_content"]}
    thought, patch, find = post(chat, "responses", body).json()["output"]
    assert (patch["type"], patch["input"], find["namespace"], find["name"]) == (
        "custom_tool_call",
        "+a",
        "maps",
        "find",
    )
    given += [thought | {"content": None}, patch, {"type": "item_reference", "id": find["id"]}]
    given.append({"type": "custom_tool_call_output", "call_id": patch["call_id"], "output": "Done"})
    post(chat, "responses", body | {"reasoning": {"effort": "low"}})
    assert read(chat, 0).startswith(f"<|start|>system\npatch maps.find{END}")
    assert read(chat) == f"{read(chat, 0)}{said}\n<|start|>tool\nDone{END}\n{CUE}low"


def test_a_request_as_claude_code_sends_it():
    chat = chat_of(END)
    texts = ["x-anthropic-billing-header: cc_version=2; cch=1a2b3;", SYSTEM]
    body = {
        "system": [{"type": "text", "text": text, "cache_control": {"type": "ephemeral"}} for text in texts],
        "messages": ASKED,
        "thinking": {"type": "disabled"},
        "output_config": {"effort": "high"},
        "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
    }
    assert post(chat, "v1/messages?beta=true", body, headers={"anthropic-beta": "any"}).status_code == 200
    assert read(chat) == f"<|start|>system\n{SYSTEM}{END}\n<|start|>user\n{QUESTION}{END}\n{CUE}highFalse"


IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": ""}}
REFUSED = [
    ("responses", "input", [user([{"type": "input_image", "file_id": "file-1"}])]),
    ("responses", "input", [{"type": "reasoning", "encrypted_content": "gAAA"}, *ASKED]),
    ("responses", "input", [{"type": "item_reference", "id": "other"}]),
    ("responses", "previous_response_id", "resp_other"),
    ("responses", "tools", [{"type": "web_search"}]),
    ("responses", "tool_choice", "required"),
    ("responses", "text", {"format": {"type": "json_object"}}),
    ("responses", "include", ["message.output_text.logprobs"]),
    ("responses", "truncation", "auto"),
    ("responses", "conversation", "conv_1"),
    ("messages", "messages", [user([IMAGE])]),
    ("messages", "messages", [user([{"type": "tool_result", "content": [IMAGE]}])]),
    ("messages", "messages", [user([{"type": "tool_use", "name": "find"}])]),
    ("messages", "tools", [{"type": "bash_20250124", "name": "bash"}]),
    ("messages", "tool_choice", {"type": "any"}),
    ("messages", "output_config", {"format": {"type": "json_schema", "schema": {}}}),
    ("messages", "context_management", {"edits": [{"type": "clear_tool_uses_20250919"}]}),
    ("messages", "max_tokens", 0),
]


@pytest.mark.parametrize(("route", "field", "value"), REFUSED)
def test_what_cannot_be_honoured_is_refused_by_its_field(route, field, value):
    chat = chat_of()
    response = post(chat, route, {"input" if route == "responses" else "messages": ASKED, field: value})
    error = response.json()["error"]
    assert (response.status_code, error["type"]) == (400, "invalid_request_error") and field in error[
        "message"
    ]
    assert (response.json().get("type") == "error") == (route == "messages") and not chat.asks


def test_a_request_that_is_sent_again_is_one_sample():
    def send(chat, retries, **options):
        headers = {"x-stainless-retry-count": str(retries)}
        return post(chat, "messages", {"messages": ASKED}, headers=headers, **options).json()["content"][0][
            "text"
        ]

    chat = chat_of("a" + END, "b" + END)
    assert [send(chat, 0), send(chat, 1), send(chat, 0)] == ["a", "a", "b"]  # the first answer was lost

    async def given_up_and_made_again(chat):
        with suppress(TimeoutError):
            await asyncio.wait_for(chat(ASKED), 0.01)
        return await chat(ASKED)

    chat = chat_of("a" + END, "a" + END, delay_s=0.1, max_turns=1)
    assert asyncio.run(given_up_and_made_again(chat))["content"] == "a"
    first, second = chat.asks  # the controller answers a turn that it knows without sampling
    assert (first.seed, first.max_tokens) == (second.seed, second.max_tokens) and len(chat.history.calls) == 1


def test_a_socket_serves_one_episode_while_its_block_lasts():
    own, other = chat_of("Here" + END), chat_of("There" + END)
    listener = socket.create_server(("127.0.0.1", 0))
    base_url, others_path = f"http://127.0.0.1:{listener.getsockname()[1]}", httpx.URL(other.base_url).path

    async def play():
        async with httpx.AsyncClient(base_url=base_url, trust_env=False) as client:
            async with own.serve_on(listener):
                paths = "/v1", others_path
                answers = [await client.post(f"{path}/messages", json={"messages": ASKED}) for path in paths]
            with pytest.raises(httpx.TransportError):
                await client.post("/v1/messages", json={"messages": ASKED})
        return answers

    served, refused = asyncio.run(play())
    assert (served.json()["content"][0]["text"], refused.status_code, other.asks) == ("Here", 404, [])
