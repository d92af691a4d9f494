"""A reward for each turn: the model is asked three times, and earns 1 for each reply that is short enough.

rlhf train ... agent.fn=examples/turn_rewards.py:play algorithm=reinforce_pp

Under reinforce_pp and ppo, a reply is credited with its own reward and the later ones, and not the earlier.
"""

LIMITS = (12, 6, 3)  # words, for each turn


async def play(row, chat):
    messages, rewards = list(row["prompt"]), []
    for limit in LIMITS:
        reply = await chat(messages)
        rewards.append(float(0 < len(reply["content"].split()) <= limit))
        messages += [reply, {"role": "user", "content": "Say that in fewer words."}]
    return {"score": float(all(rewards)), "turn_rewards": rewards}  # the score is a bonus, earned at the end
