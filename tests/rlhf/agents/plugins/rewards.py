def as_verl(solution_str, extra_info):
    extras = {"turns": extra_info["num_turns"], "sees_results": "right" in solution_str}
    return {"score": sum(extra_info["tool_rewards"]), **extras}


def as_trl(prompts, completions, **columns):
    """How many messages follow the prompt."""
    assert all(len(prompt) == 1 for prompt in prompts)
    return [len(completion) for completion in completions]


def reads_settings(environments, user, bonus):
    return [user["base"] + (bonus[0] or 0)]


def reads_state(environments, **columns):
    return [getattr(each, "count", None) for each in environments]
