"""Episodes on their way through a checkpoint."""

import math

import numpy as np

from rlhf.agents.tree import episode_of
from rlhf.plugins.runner import Failure
from rlhf.rollout.stored import as_json, from_json, restore_group, stored_group
from tests.episodes import PROMPT, group_of, turn_of


def test_an_agents_episode_comes_back_as_it_was():
    turns = [turn_of([1, 2], [3], own=np.array([0.1])), turn_of([1, 4], [5, 6], own=np.array([0.2, 0.3]))]
    before = episode_of(
        PROMPT,
        turns,
        truncated=True,
        messages=[{"role": "user", "content": "\u00e9"}],
        prompt_messages=1,
        transcript=[4, 5, 6],
        grade=(math.inf, {"style": 0.5}),
        tool_rewards=[1.0],
        live_grades={1: Failure("late", timed_out=True), 2: (None, {})},
    )
    group = group_of(before)
    restore_group(group, from_json(as_json(stored_group(group))), segment_tokens=4)
    assert group.episodes[0] is not before
    np.testing.assert_equal(vars(group.episodes[0]), vars(before))
