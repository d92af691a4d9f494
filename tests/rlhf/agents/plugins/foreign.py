"""Agents that need only the standard library. The row's `case` names one."""

import asyncio
import json
import os
import signal
import sys
import time
import urllib.request
from pathlib import Path

import rlhf

TOOLS = [{"type": "function", "function": {"name": "add", "parameters": {"type": "object"}}}]
_outages = [rlhf.Outage("the search engine is down")]


async def with_tools(messages, chat):
    while calls := (reply := await chat(messages, tools=TOOLS)).get("tool_calls"):
        sums = [sum(call["function"]["arguments"].values()) for call in calls]
        messages += [reply, *({"role": "tool", "content": str(each)} for each in sums)]
    return {"score": float(reply["content"]) + chat.user["bonus"], "minor": sys.version_info[1]}


def in_a_thread(messages, chat):
    body = json.dumps({"messages": messages}).encode()
    with urllib.request.urlopen(f"{chat.base_url}/chat/completions", body) as reply:
        return len(json.load(reply)["choices"][0]["message"]["content"])


async def blocking_client(messages, chat):
    return in_a_thread(messages, chat)


async def raises(messages, chat):
    await chat(messages)
    return 1 / 0


async def hangs(messages, chat):
    await chat(messages)
    await asyncio.Event().wait()


async def crashes(messages, chat):
    await chat(messages)
    os.kill(os.getpid(), signal.SIGKILL)


async def cut_off(messages, chat):
    await chat(messages)
    if _outages:
        raise _outages.pop()
    return 3


async def endless(messages, chat):
    while True:
        await chat(messages)


def on_a_node(messages, chat):
    """It says where it is, and waits for the file `go` before it ends."""
    length = in_a_thread(messages, chat)
    Path(f"node_{os.environ['RAY_RAYLET_PID']}").touch()
    while not Path("go").exists():
        time.sleep(0.05)
    return length


async def play(row, chat):
    agent = globals()[row["case"].rstrip("0123456789")]
    if asyncio.iscoroutinefunction(agent):
        return await agent(row["prompt"], chat)
    return await asyncio.to_thread(agent, row["prompt"], chat)
