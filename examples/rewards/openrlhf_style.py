"""OpenRLHF's form.

reward.fn=examples/rewards/openrlhf_style.py:reward_func
"""


def reward_func(queries, prompts, labels):
    """A query is the prompt and the response, with their special tokens."""
    responses = [query.removeprefix(prompt) for query, prompt in zip(queries, prompts, strict=True)]
    return {
        "rewards": [float(str(label) in text) for text, label in zip(responses, labels, strict=True)],
        "extra_logs": {"characters": [len(text) for text in responses]},
    }
