"""Users' own loops. The row's `case` names one."""

import asyncio
import json
from pathlib import Path

import httpx
import openai

from rlhf.plugins.outages import Outage

_attempts, _outages = [], []
TOOLS = [{"type": "function", "function": {"name": "add", "parameters": {"type": "object"}}}]


def results(message):
    return [
        {
            "role": "tool",
            "tool_call_id": call.id,
            "content": str(sum(json.loads(call.function.arguments).values())),
        }
        for call in message.tool_calls or ()
    ]


async def conversed(messages, complete):
    while (
        choice := (await complete(model="any", messages=messages, tools=TOOLS)).choices[0]
    ).message.tool_calls:
        assert choice.finish_reason == "tool_calls"
        messages += [choice.message.model_dump(), *results(choice.message)]
    return float(choice.message.content)


async def client(messages, chat):
    return await conversed(
        messages, openai.AsyncOpenAI(base_url=chat.base_url, api_key="-").chat.completions.create
    )


async def blocking_client(messages, chat):
    async def complete(**request):
        return openai.OpenAI(base_url=chat.base_url, api_key="-").chat.completions.create(**request)

    return await conversed(messages, complete)


async def streaming(messages, chat):
    async def complete(**request):
        async with openai.AsyncOpenAI(base_url=chat.base_url, api_key="-").chat.completions.stream(
            **request
        ) as stream:
            return await stream.get_final_completion()

    return await conversed(messages, complete)


async def refused(messages, chat):
    assert chat.base_url.startswith("http://127.0.0.1:")
    Path("url").write_text(chat.base_url)
    await chat(messages)
    guessed = f"{chat.base_url.rsplit('/', 2)[0]}/{'0' * 32}/v1"
    urls = f"{chat.base_url}/chat/completions", f"{chat.base_url}/embeddings", f"{guessed}/chat/completions"
    return sum(
        httpx.post(url, json={"messages": messages, "n": 2}, timeout=60, trust_env=False).status_code
        for url in urls
    )


async def raises(messages, chat):
    await chat(messages)
    return 1 / 0


async def hangs(messages, chat):
    await chat(messages)
    await asyncio.Event().wait()


async def flaky(messages, chat):
    await chat(messages)
    _attempts.append(1)
    return 1 / (len(_attempts) > 1)


async def cut_off(messages, chat):
    await chat(messages)
    _outages.append(1)
    if len(_outages) < 3:
        raise Outage("the search engine is down")
    return 3


async def unsendable(messages, chat):
    await chat([*messages, await chat(messages) | {"more": (each for each in messages)}])


async def scores(messages, chat):
    await chat(messages)
    return {"score": 2, "style": 0.5}


async def leaves_it(messages, chat):
    await chat(messages)


async def endless(messages, chat):
    while True:
        await chat(messages)


async def endless_client(messages, chat):
    create = openai.AsyncOpenAI(base_url=chat.base_url, api_key="-").chat.completions.create
    while True:
        await create(model="any", messages=messages)


async def play(row, chat):
    return await globals()[row["case"]](row["prompt"], chat)
