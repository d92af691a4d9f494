async def play(row, chat):
    """One to three turns. The history keeps only a reply's first word, so the episodes are trees."""
    messages = row["prompt"]
    for _ in range(3):
        reply = (await chat(messages))["content"]
        messages += [
            {"role": "assistant", "content": reply.partition(" ")[0]},
            {"role": "user", "content": "w9"},
        ]
        if reply.endswith(tuple("01234")):
            break
    return len(reply) / 10
