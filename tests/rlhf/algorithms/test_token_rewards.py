"""Rewards for tokens and turns, from what a function returns to the advantages, against worked values."""

import numpy as np
import pytest
import torch

from rlhf.agents.tree import episode_of
from rlhf.config.reward import RewardSettings
from rlhf.episode import Episode
from rlhf.grade import BadReturn, grade_of
from rlhf.rewards.scores import Part, set_scores
from rlhf.rollout.batching import batch_of
from tests.episodes import PROMPT, group_of, turn_of
from tests.rlhf.algorithms import cases
from tests.rlhf.algorithms.cases import NAN, algorithm, assert_close


def branching():
    """The second call drops the 4 and reads a tool's 5, and the third starts again: 3 4 5 6 7 8."""
    return episode_of(
        PROMPT,
        [turn_of([1, 2], [3, 4]), turn_of([1, 2, 3, 5], [6]), turn_of([1, 2], [7, 8])],
        messages=[],
        transcript=[7, 8],
    )


def scored(returned, weight=1.0, **settings):
    """That tree with this grade, and an episode of one token that earns 1. Its context has a further 9."""
    episodes = [branching(), episode_of(PROMPT, [turn_of([1, 2, 9], [3])], messages=[])]
    grades = dict(zip(episodes, map(grade_of, (returned, {"turn_rewards": [1 / weight]})), strict=True))
    set_scores(episodes, [Part("f", weight, grades)], RewardSettings(**settings), 10)
    return batch_of([group_of(*episodes)])


TURNS = {"score": 8, "turn_rewards": [1, 2, 4]}


@pytest.mark.parametrize(
    ("returned", "weight"), [(TURNS, 1), ({"score": 4, "token_rewards": torch.tensor([0, 0.5, 1, 0, 2])}, 2)]
)
def test_a_turns_reward_lies_on_its_last_token_and_counts_in_the_total(returned, weight):
    batch = scored(returned, weight)
    assert_close(batch["token_rewards"], [0, 1, 0, 2, 0, 4, 0, 1])
    assert (batch["reward"].tolist(), batch["raw_reward"].tolist()) == ([8, 0], [15, 1])


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({"advantage": "reinforce"}, [15, 15, 0, 14, 12, 12, 0, 1]),
        ({"advantage": "reinforce", "gamma": 0.5}, [1.75, 3.5, 0, 5, 6, 12, 0, 1]),
        ({"advantage": "remax"}, [12, 12, 0, 11, 9, 9, 0, -2]),
        ({"advantage": "gae", "lam": 0}, [0, 1, 0, 2, 0, 11, 0, 0]),
        ({"advantage": "dr_grpo"}, [7, 7, 0, 7, 7, 7, 0, -7]),
        ({"advantage": "rloo"}, [14, 14, 0, 14, 14, 14, 0, -14]),
        ({"advantage": "grpo"}, np.array([1, 1, 0, 1, 1, 1, 0, -1]) / 2**0.5),
    ],
)
def test_each_estimator_on_a_tree(keys, expected):
    batch = (
        scored(TURNS)
        .with_per_token(values=torch.ones(8))
        .with_per_response(greedy_reward=torch.full([2], 3.0))
    )
    assert_close(algorithm(whiten=False, **keys).with_advantages(batch, 0.0)["advantages"], expected)
    assert_close(batch["token_rewards"], [0, 1, 0, 2, 0, 4, 0, 1])  # a replay buffer may use it again


def test_a_masked_tokens_reward_is_kept_and_the_kl_is_added():
    columns = {"mask": [0, 1, 0, 1, 1], "token_rewards": [1, 2, 4, 8, NAN], "ref_logprobs": [-2] * 5}
    batch = cases.batch_of([4, 1], reward=[16, 0], sampler_logprobs=[-1] * 5, **columns)
    result = algorithm("reinforce_pp", whiten=False).with_advantages(batch, 0.5)
    assert_close(result["advantages"], [0, 30, 0, 23.5, 0])
    assert result["mask"].tolist() == [False, True, False, True, False]


def test_shaping_acts_on_the_total_and_the_difference_is_earned_at_the_end():
    batch = scored(TURNS, clip=(0, 5))
    assert (batch["reward"].tolist(), batch["raw_reward"].tolist()) == ([-2, 0], [5, 1])


@pytest.mark.parametrize(
    "returned", [{"turn_rewards": [1, 2]}, {"token_rewards": [1] * 6}, {"turn_rewards": [1, NAN, 2]}]
)
def test_rewards_that_do_not_fit_are_the_samples_failure(returned):
    batch = scored(returned, on_failure=-3)
    assert batch.episodes[0].score.failure and batch["reward"][0] == -3
    assert not batch["token_rewards"][:6].any()


def test_a_single_response_is_one_turn_and_calls_beyond_a_limit_earn_at_the_end():
    episode = Episode(PROMPT, has_ended=True, ids=np.int32([3, 4]), truncated=True)
    set_scores(
        [episode], [Part("f", 1.0, {episode: grade_of({"turn_rewards": [1, 2]})})], RewardSettings(), 2
    )
    assert (episode.score.reward, episode.score.token_rewards.tolist()) == (3, [0, 1])


@pytest.mark.parametrize("value", [1, "12", [None], {0: 1}])
def test_rewards_that_are_no_list_of_numbers_are_refused(value):
    with pytest.raises(BadReturn):
        grade_of({"turn_rewards": value})
