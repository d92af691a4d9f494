from math import e, log

import pytest
import torch

from tests.rlhf.algorithms.cases import NAN, PRESETS, algorithm, assert_close, batch_of, random_step, run


def policy(lengths, advantages, ratios, **keys):
    """The loss where the old policy and the sampler agree, and the new policy is `ratios` times likelier."""
    old = [-2.0] * sum(lengths)
    update = batch_of(
        lengths, advantages=advantages, mask=[1] * len(old), old_logprobs=old, sampler_logprobs=old
    )
    return run(algorithm(**keys).policy_loss(update, 0.0), logprobs=[log(ratio) - 2 for ratio in ratios])


def test_ppo_clips_only_where_the_ratio_has_moved_far_enough_the_right_way():
    result = policy([5], [1, 1, 1, -1, -1], [1.25, 1.5, 0.5, 0.5, 4], clip_high=0.28)
    assert_close(result["loss"], (-1.25 - 1.28 - 0.5 + 0.8 + 4) / 5)
    assert_close(result["logprobs"], [-0.25, 0, -0.1, 0, 0.8])
    assert_close(result["actor/clip_fraction"], 0.4)


def test_dual_clip_bounds_the_loss_of_a_negative_advantage():
    result = policy([2], [-1, -1], [2, 4], dual_clip=3)
    assert_close(result["loss"], 2.5)
    assert_close(result["logprobs"], [1, 0])


def test_gspo_clips_whole_responses_by_their_geometric_mean_ratio():
    result = policy([2, 2], [1] * 4, [2.2, 0.55, 4, 1], loss="gspo", average="sequence")
    assert_close(result["loss"], -(1.1 + 1.2) / 2)
    assert_close(result["logprobs"], [-0.275, -0.275, 0, 0])


def test_cispo_keeps_the_gradient_of_a_clipped_token():
    result = policy([2], [1, -1], [7, 0.1], preset="cispo")
    assert_close(result["loss"], (-5 * (log(7) - 2) + 0.1 * (log(0.1) - 2)) / 2)
    assert_close(result["logprobs"], [-2.5, 0.05])


@pytest.mark.parametrize(("average", "expected"), [("token", 1), ("sequence", 2), ("constant", 0.2)])
def test_the_mean_is_not_a_mean_of_means(average, expected):
    assert_close(policy([1, 3], [-4, 0, 0, 0], [1] * 4, average=average)["loss"], expected)


@pytest.mark.parametrize(("cap", "gradient"), [(2, [-0.25, -1]), (None, [-0.5, -0.5])])
def test_without_old_logprobs_the_gap_is_measured_from_the_current_policy(cap, gradient):
    update = batch_of([2], advantages=[1, 1], mask=[1, 1], sampler_logprobs=[log(0.4), log(0.1)])
    result = run(algorithm(sampler_cap=cap).policy_loss(update, 0.0), logprobs=[log(0.2), log(0.3)])
    assert_close(result["logprobs"], gradient)
    assert_close(result["rollout/logprob_gap"], log(6) / 2)
    assert result["actor/old_kl"] == result["actor/clip_fraction"] == 0
    assert result.get("rollout/capped_fraction") == (cap and 0.5)


def test_tokens_outside_the_sampler_mask_have_no_gradient_and_keep_their_share_of_the_divisor():
    sampler = [log(0.5), log(0.25), log(0.1), log(0.05)]  # ratios of 0.4, 0.8, 2 and 4
    update = batch_of([4], advantages=[1] * 4, mask=[1] * 4, sampler_logprobs=sampler)
    masked = algorithm(sampler_cap=5, sampler_mask=[0.5, 3], entropy_coef=1)
    result = run(masked.policy_loss(update, 0.0), logprobs=[log(0.2)] * 4, entropy=[1] * 4)
    assert_close(result["logprobs"], [0, -0.8 / 4, -2 / 4, 0])
    assert_close(result["entropy"], [0, -1 / 4, -1 / 4, 0])
    assert result["rollout/masked_fraction"] == 0.5


def test_old_kl_is_that_of_the_old_policy_from_the_new():
    assert_close(policy([1], [1], [2])["actor/old_kl"], 2 - 1 - log(2))


@pytest.mark.parametrize(
    ("estimator", "kl", "slope"), [("k1", 1, 1), ("k2", 0.5, 1), ("k3", 1 / e, 1 - 1 / e)]
)
@pytest.mark.parametrize(("kl_in", "weight"), [("loss", 0.5), ("reward", 0)])
def test_the_kl_is_always_measured_but_charged_in_one_place(estimator, kl, slope, kl_in, weight):
    update = batch_of([1], advantages=[0], mask=[1], sampler_logprobs=[-1], ref_logprobs=[-2])
    result = run(algorithm(kl_in=kl_in, kl_estimator=estimator).policy_loss(update, 0.5), logprobs=[-1])
    assert_close(result["actor/ref_kl"], kl)
    assert_close(result["loss"], weight * kl)
    assert_close(result["logprobs"], [weight * slope])


@pytest.mark.parametrize("coef", [0, 0.1])
def test_entropy_is_in_the_graph_only_with_a_bonus(coef):
    update = batch_of([2], advantages=[0, 0], mask=[1, 1], sampler_logprobs=[-1, -1])
    batch, loss = algorithm(entropy_coef=coef).policy_loss(update, 0.0)
    outputs = {name: torch.tensor([1.0, 3.0], requires_grad=True) for name in ("logprobs", "entropy")}
    value, metrics = loss(outputs, batch)
    value.backward()
    assert_close(value, -2 * coef)
    assert_close(metrics["actor/entropy"], 2)
    assert (outputs["entropy"].grad is None) == (coef == 0)


@pytest.mark.parametrize(
    ("clip", "squares", "gradient"), [(0.2, 0.64 + 4, [0, -1]), (None, 0.25 + 4, [-0.25, -1])]
)
def test_a_value_that_has_moved_far_enough_is_pulled_no_further(clip, squares, gradient):
    update = batch_of([2], values=[0, 0], returns=[1, 1], mask=[1, 1])
    result = run(algorithm(value_clip=clip).value_loss(update), values=[0.5, -1])
    assert_close(result["critic/loss"], squares / 4)
    assert_close(result["values"], gradient)
    assert_close(result["critic/value"], -0.25)
    assert_close(result["critic/return"], 1)


def results_of(ours, step, outputs):
    update = ours.with_advantages(step, 0.1)
    results = [run(ours.policy_loss(update, 0.1), logprobs=outputs, entropy=outputs)]
    if ours.settings.needs_critic:
        results.append(run(ours.value_loss(update), values=outputs))
    return [value for result in results for value in result.values()]


@pytest.mark.parametrize("preset", PRESETS)
@pytest.mark.parametrize("poison", [NAN, -float("inf")])
def test_nothing_on_a_dead_token_reaches_a_loss_a_metric_or_a_gradient(preset, poison):
    ours = algorithm(preset, entropy_coef=0.1)
    step = random_step([3, 2, 2], reward=[1, NAN, 0], mask=[1, 0, 1, 1, 1, 1, 1])
    dead, outputs = torch.tensor([1, 3, 4]), step["old_logprobs"] + 1e-4
    floats = {name: column for name, column in step.per_token.items() if column.is_floating_point()}
    poisoned = step.with_per_token(
        **{name: each.index_fill(0, dead, poison) for name, each in floats.items()}
    )
    actual = results_of(ours, poisoned, outputs.index_fill(0, dead, poison))
    torch.testing.assert_close(actual, results_of(ours, step, outputs), atol=0, rtol=0)


@pytest.mark.parametrize("preset", PRESETS)
def test_an_update_with_no_live_token_gives_zero(preset):
    results = results_of(algorithm(preset), random_step([2, 1], reward=[NAN, NAN]), [-1.0] * 3)
    assert not any(value.any() for value in results)


@pytest.mark.parametrize("preset", PRESETS)
def test_wild_ratios_stay_finite(preset):
    step = random_step([1, 1, 1], old_logprobs=[-300, 0, 0], sampler_logprobs=[-900, -300, 0])
    assert all(value.isfinite().all() for value in results_of(algorithm(preset), step, [0, -300, -300]))


def test_the_workers_get_only_the_columns_that_a_loss_reads():
    ours = algorithm()
    update = ours.with_advantages(random_step([2, 1]), 0.0)
    actor, critic = ours.policy_loss(update, 0.0)[0], ours.value_loss(update)[0]
    assert set(actor.per_token) == {"mask", "advantages", "sampler_logprobs", "old_logprobs"}
    assert set(critic.per_token) == {"mask", "returns", "values"}
    assert set(actor.per_response) == set(critic.per_response) == {"weight"}


def test_the_teachers_term_is_clipped_before_its_coefficient():
    logprobs = [-1.0, -9.0, -2.0]
    columns = {"teacher_logprobs": [-9.0, -1.0, -1.0], "sampler_logprobs": logprobs, "advantages": [0.0] * 3}
    sent = algorithm("distill", teacher_clip=2, teacher_coef=3).policy_loss(
        batch_of([3], mask=[1] * 3, **columns), 0
    )
    assert_close(run(sent, logprobs=torch.tensor(logprobs), entropy=torch.zeros(3))["logprobs"], [2, -2, -1])
