"""Episodes on their way through a checkpoint."""

import math
from base64 import b64encode

import numpy as np
import pytest

import rlhf
from rlhf.agents.tree import episode_of
from rlhf.episode import Episode
from rlhf.grade import Grade
from rlhf.job import Job
from rlhf.plugins.runner import Failure
from rlhf.rollout.backlog import Backlog
from rlhf.rollout.stored import as_json, from_json, restore_group, stored_group
from tests.episodes import PROMPT, group_of, turn_of
from tests.fake_workers import keep_all
from workers.completion import Completion


@pytest.fixture(scope="module")
def job(task):
    return Job.of(rlhf.load_config([*task, "batch.samples_per_prompt=2"]))


def test_an_agents_episode_comes_back_as_it_was():
    turns = [turn_of([1, 2], [3], own=np.array([0.1])), turn_of([1, 4], [5, 6], own=np.array([0.2, 0.3]))]
    before = episode_of(
        PROMPT,
        turns,
        truncated=True,
        messages=[{"role": "user", "content": "\u00e9"}],
        prompt_messages=1,
        transcript=[4, 5, 6],
        grade=Grade(math.inf, {"style": 0.5}),
        tool_rewards=[1.0],
        live_grades={1: Failure("late", timed_out=True), 2: Grade(None)},
    )
    group = group_of(before)
    restore_group(group, from_json(as_json(stored_group(group))), segment_tokens=4)
    assert group.episodes[0] is not before
    np.testing.assert_equal(vars(group.episodes[0]), vars(before))


@pytest.mark.parametrize(
    ("grade", "others", "again"),
    [
        (Failure("down", outage=True), Grade(1.0), [True, False]),
        (Failure("raised"), Grade(1.0), [False, False]),
        (Failure("raised"), Failure("raised"), [True, True]),  # more than reward.max_failed
    ],
)
def test_a_resume_plays_those_episodes_again_that_would_stop_it(job, grade, others, again):
    backlog = Backlog(job, keep_all)
    backlog.admit(1, 0)
    backlog.groups[0].episodes = [Episode.left_out(PROMPT, each) for each in (grade, others)]
    (resumed := Backlog(job, keep_all)).restore(backlog.snapshot()())
    assert [not each.has_ended for each in resumed.groups[0].episodes] == again


def test_routes_of_format_2_get_an_entry_for_the_last_token():
    """A response of two tokens after a prompt of one, with routes for the two that were inputs."""
    ids, zeros = (b64encode(np.array(each, "<i4").tobytes()).decode() for each in ([7, 8], [0, 0]))
    stored = {"ids": ids, "logprobs": zeros, "versions": zeros, "truncated": False, "played": None}
    stored["routes"] = ["|u1", [2, 1, 1], b64encode(bytes([3, 4])).decode()]
    group = group_of(None, None)
    restore_group(group, {"rounds": 1, "episodes": [stored | {"has_ended": x} for x in (True, False)]}, 2)
    ended, (turn,) = group.episodes[0], group.episodes[1].turns
    more = Completion(np.array([9]), {"routes": np.array([5, 0])[:, None, None]})
    assert ended.columns["routes"].flatten().tolist() == [3, 4, 0]
    assert turn.completion.extended(more).columns["routes"].flatten().tolist() == [3, 4, 5, 0]
