"""A receptionist with one tool, the building's directory. No prompt holds the answer."""

import re
import zlib

EXAMPLE = [
    {"role": "system", "content": "Write lookup(name) to search the directory. Then give the room."},
    {"role": "user", "content": "Which room is Sam in?"},
    {"role": "assistant", "content": "lookup(Sam)"},
    {"role": "user", "content": "Directory: 412"},
    {"role": "assistant", "content": "Room 412."},
]


def lookup(name: str) -> int:
    return 100 + zlib.crc32(name.encode()) % 900


async def play(row: dict, chat) -> dict:
    messages = EXAMPLE + row["prompt"]
    reply = await chat(messages)
    if call := re.search(r"lookup\((\w+)\)", reply["content"]):
        reply = await chat([*messages, reply, {"role": "user", "content": f"Directory: {lookup(call[1])}"}])
    is_right = re.findall(r"\d+", reply["content"]) == [str(lookup(row["name"]))]
    return {"score": float(is_right), "looked_up": bool(call)}
