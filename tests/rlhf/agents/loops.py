"""An agent that appends, one that rewrites its history, and one that branches."""

import asyncio


def user(text):
    return {"role": "user", "content": text}


async def appends(messages, chat):
    for word in "w10", "w11 w12":
        messages = [*messages, await chat(messages), user(word)]
    return await chat(messages)


async def rewrites(messages, chat):
    """Each turn keeps only the first word of the earlier replies, and the last starts from nothing."""
    for word in "w10", "w11 w12":
        reply = await chat(messages)
        messages = [*messages, reply | {"content": " ".join(reply["content"].split()[:1])}, user(word)]
    await chat(messages)
    return await chat([{"role": "system", "content": "w13"}, user("w14")])


async def branches(messages, chat):
    """Two sub-agents with one question and a third with another, at once; then a summary."""
    messages = [*messages, await chat(messages)]
    replies = await asyncio.gather(*(chat([*messages, user(word)]) for word in ("w10", "w10", "w11")))
    return await chat([*messages, user(" ".join(sorted(each["content"] for each in replies)) or "w12")])


AGENTS = [appends, rewrites, branches]
