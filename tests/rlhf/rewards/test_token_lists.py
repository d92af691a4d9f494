"""Rewards for tokens, on their way from a function's process."""

import pytest


@pytest.mark.slow
def test_a_trl_function_rewards_tokens(judge):
    source = """
    def f(completion_ids):
        return [{"score": 10, "token_rewards": [token - 6 for token in ids]} for ids in completion_ids]
    """
    (group,) = judge(source)("w7 w9", "w8").groups
    assert [each.score.token_rewards.tolist() for each in group.episodes] == [[1, 3], [2]]
    assert [each.score.reward for each in group.episodes] == [14, 12]
