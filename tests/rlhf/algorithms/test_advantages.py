from dataclasses import replace

import numpy as np
import pytest
import torch

from models.errors import UserError
from rlhf.algorithms import ragged
from rlhf.episode import Episode, Score
from rlhf.plugins.runner import Failure
from tests.rlhf.algorithms.cases import NAN, PRESETS, algorithm, assert_close, batch_of, random_step

HALF = 0.5**0.5 * (1 - 1e-6)  # two rewards standardised, with GRPO's epsilon


def advantages(preset, batch, kl_coef=0.0, **keys):
    return algorithm(preset, **keys).with_advantages(batch, kl_coef)["advantages"]


def test_gae_has_the_reward_on_the_last_token():
    batch = batch_of([3], reward=[1], values=[0.5] * 3)
    result = algorithm(lam=0.5, whiten=False).with_advantages(batch, 0.0)
    assert_close(result["advantages"], [0.125, 0.25, 0.5])
    assert_close(result["returns"], [0.625, 0.75, 1])


def test_whitening_changes_the_advantages_but_not_the_returns():
    result = algorithm().with_advantages(batch_of([2, 1], reward=[1, 3], values=[0, -1, 0]), 0.0)
    assert_close(result["advantages"], [-1, 0, 1])
    assert_close(result["returns"], [1, 1, 3])


@pytest.mark.parametrize(
    ("preset", "expected"),
    [
        ("grpo", [-HALF, 0, HALF]),
        ("dr_grpo", [-1, 0, 1]),
        ("rloo", [-2, 0, 2]),
        ("remax", [0.5, 1, 2.5]),
        ("reinforce_pp", [-1, 1, 0]),
    ],
)
def test_groups_are_found_by_index(preset, expected):
    batch = batch_of([1, 1, 1], [0, 1, 0], reward=[1, 5, 3], greedy_reward=[0.5, 4, 0.5])
    assert_close(advantages(preset, batch), expected)


@pytest.mark.parametrize("missing", [NAN, float("inf")])
def test_a_missing_score_is_not_a_zero(missing):
    result = algorithm("grpo").with_advantages(batch_of([1, 2, 1], reward=[1, missing, 0]), 0.0)
    assert_close(result["advantages"], [HALF, 0, 0, -HALF])
    assert result["mask"].tolist() == [True, False, False, True]


@pytest.mark.parametrize("preset", PRESETS)
def test_unscored_and_empty_responses_are_as_if_absent(preset):
    reward = [0.3, NAN, 1, NAN, 2, -1, 7, 0.5]
    batch = random_step([3, 2, 4, 1, 2, 5, 0, 1], [0, 0, 0, 1, 2, 2, 2, 0], reward=reward)
    kept = [0, 2, 4, 5, 7]
    result = algorithm(preset).with_advantages(batch, 0.1)
    alone = algorithm(preset).with_advantages(batch.select(kept), 0.1)
    for name, column in alone.per_token.items():
        assert_close(result.select(kept)[name], column)
    dead = result.select([1, 3])
    assert not dead["mask"].any() and not dead["advantages"].any()


def test_remax_leaves_out_a_prompt_whose_greedy_response_has_no_score():
    batch = batch_of([1, 1], [0, 1], reward=[1, 2], greedy_reward=[NAN, 0.5])
    result = algorithm("remax").with_advantages(batch, 0.0)
    assert_close(result["advantages"], [0, 1.5])
    assert result["mask"].tolist() == [False, True]


@pytest.mark.parametrize("preset", ["grpo", "rloo", "reinforce_pp"])
def test_equal_rewards_give_exactly_no_advantage(preset):
    assert not advantages(preset, batch_of([1] * 7, reward=[100.3] * 7)).any()


def test_kl_in_the_reward_is_charged_token_by_token():
    batch = batch_of([2, 1], reward=[1, 0], sampler_logprobs=[-1, -1, -2], ref_logprobs=[-2, -3, -1])
    assert_close(advantages("reinforce_pp", batch, 0.1, whiten=False), [0.7, 0.8, 0.1])
    assert_close(advantages("reinforce_pp", batch, 0.1, whiten=False, kl_in="loss"), [1, 1, 0])
    assert_close(advantages("rloo", batch, 0.1), [0.6, 0.6, -0.6])


def test_tool_turns_are_skipped_and_the_last_own_token_is_rewarded():
    batch = batch_of([5], reward=[1], values=[0.5, NAN, 0.5, 0.5, NAN], mask=[1, 0, 1, 1, 0])
    assert_close(advantages("ppo", batch, lam=0.5, whiten=False), [0.125, 0, 0.25, 0.5, 0])


def test_a_truncated_response_stays_in_the_baseline_but_leaves_the_loss_and_the_whitening():
    batch = batch_of([1, 2, 1], reward=[1, 5, 3], truncated=[0, 1, 0])
    result = algorithm("dr_grpo", mask_truncated=True).with_advantages(batch, 0.0)
    assert result["mask"].tolist() == [True, False, False, True]
    assert_close(result["advantages"], [-2, 0, 0, 0])
    assert_close(advantages("reinforce_pp", batch, mask_truncated=True), [-HALF, 0, 0, HALF])
    assert_close(advantages("dr_grpo", batch), [-2, 2, 2, 0])


@pytest.mark.parametrize("preset", PRESETS)
def test_the_incoming_columns_are_left_as_they_were(preset):
    batch = random_step([3, 1, 2], mask=[1] * 6)
    before = {name: column.clone() for name, column in (batch.per_token | batch.per_response).items()}
    result = algorithm(preset, mask_truncated=True, whiten=True).with_advantages(batch, 0.1)
    assert all(torch.equal(batch[name], column) for name, column in before.items())
    assert torch.equal(result["reward"], before["reward"])


@pytest.mark.parametrize(("gamma", "lam"), [(1, 1), (1, 0.95), (0.9, 0), (0, 1)])
def test_gae_equals_a_plain_loop_on_long_and_very_ragged_responses(gamma, lam, monkeypatch):
    monkeypatch.setattr(ragged, "PIECE", 1000)
    batch = random_step([3, 1000, 30_000, 1, *range(1, 90), 2000])
    result = algorithm(gamma=gamma, lam=lam).with_advantages(batch, 0.02)

    penalties = batch.split(-0.02 * (batch["sampler_logprobs"] - batch["ref_logprobs"]))
    expected = []
    for score, rewards, values in zip(batch["reward"], penalties, batch.split(batch["values"]), strict=True):
        rewards, values, backwards = rewards.tolist(), [*values.tolist(), 0], [0]
        rewards[-1] += float(score)
        for t in reversed(range(len(rewards))):
            backwards.append(rewards[t] + gamma * values[t + 1] - values[t] + gamma * lam * backwards[-1])
        expected += backwards[:0:-1]
    expected = np.array(expected)
    assert_close(result["returns"], expected + batch["values"].numpy())
    assert_close(result["advantages"], (expected - expected.mean()) / expected.std(ddof=1))


@pytest.mark.parametrize(("target", "expected"), [(None, 1), (0.1, 1.02), (1 / 1.1, 1.01), (10, 0.98)])
def test_the_kl_coefficient_steers_towards_its_target(target, expected):
    batch = batch_of([3], sampler_logprobs=[-1, -1, NAN], ref_logprobs=[-1.5, -2.5, 0], mask=[1, 1, 0])
    assert algorithm(kl_target=target).next_kl_coef(1.0, batch) == pytest.approx(expected)


def test_the_kl_coefficient_stays_when_nothing_was_measured():
    assert algorithm(kl_target=0.1).next_kl_coef(0.3, random_step([2], mask=[0, 0])) == 0.3


def test_the_spread_of_the_advantages_and_the_explained_variance():
    """The returns are 1 1 4, with a variance of 2. The errors are 0 -1 1, with one of 2 / 3."""
    batch, logged = batch_of([2, 1, 1], reward=[1, 4, NAN], values=[1, 2, 3, 99]), {}
    algorithm().with_advantages(batch, 0.0, logged.update)
    spread = {"advantage/mean": 0, "advantage/std": (2 / 3) ** 0.5, "advantage/min": -1, "advantage/max": 1}
    assert logged == pytest.approx(spread | {"critic/explained_variance": 2 / 3}, abs=1e-6)
    algorithm().with_advantages(batch.select([0]), 0.0, (logged := {}).update)
    assert "critic/explained_variance" not in logged


def test_gdpo_passes_over_a_missing_part_and_punishes_a_failure():
    scores = [Score(0, 0, parts) for parts in ({"f": 3.0}, {"f": 1.0}, {})] + [Score(0, 0, {}, Failure("x"))]
    batch = batch_of([1] * 4, reward=[0.0] * 4)
    batch = replace(batch, episodes=tuple(Episode(None, score=each) for each in scores))
    result = algorithm("grpo", advantage="gdpo", gdpo_parts=["f"]).with_advantages(batch, 0)
    assert_close(result["advantages"], torch.tensor([2, -1, 0, -1]) / 3**0.5)  # of 3, 1 and 1
    with pytest.raises(UserError, match=r"algorithm\.gdpo_parts"):
        algorithm("grpo", advantage="gdpo", gdpo_parts=["g"]).with_advantages(batch, 0)
