from math import exp, log

import pytest
import torch
from torch.nn.functional import cross_entropy

from rlhf.algorithms.supervised import dpo_loss, reward_model_loss, sft_loss
from tests.rlhf.algorithms.cases import NAN, assert_close, batch_of, run


def test_sft_is_torchs_cross_entropy_over_the_mask():
    logits = torch.randn(5, 7, generator=torch.Generator().manual_seed(0), requires_grad=True)
    targets, mask = torch.tensor([3, 0, 6, 2, 2]), torch.tensor([0, 1, 1, 0, 1]).bool()
    batch, loss = sft_loss(batch_of([2, 3], mask=mask))
    value, metrics = loss({"logprobs": logits.log_softmax(1)[range(5), targets]}, batch)
    expected = cross_entropy(logits, targets.where(mask, -100))
    assert_close(metrics["sft/loss"], expected)
    assert_close(torch.autograd.grad(value, logits)[0], torch.autograd.grad(expected, logits)[0])


def test_sft_with_nothing_to_learn_gives_zero():
    result = run(sft_loss(batch_of([2], mask=[0, 0])), logprobs=[NAN, -1])
    assert not any(value.any() for value in result.values())


def test_bradley_terry_with_a_win_a_tie_and_a_heavy_defeat():
    result = run(reward_model_loss(batch_of([1] * 6, unit=2)), scores=[log(3), 0, 1, 1, -30, 30])
    assert_close(result["rm/loss"], (log(4 / 3) + log(2) + 60) / 3)
    assert_close(result["scores"], torch.tensor([-0.25, 0.25, -0.5, 0.5, -1, 1]) / 3)
    assert_close(result["rm/accuracy"], 1 / 3)
    assert_close(result["rm/margin"], (log(3) - 60) / 3)
    assert_close(result["rm/chosen"], (log(3) - 29) / 3)


@pytest.mark.parametrize(("columns", "margin"), [({}, 1.5), ({"mask": [1, 0, 1]}, 1.0)])
def test_dpo_compares_the_summed_log_ratios(columns, margin):
    batch = batch_of([2, 1], unit=2, ref_logprobs=[-2, -3, -1], **columns)
    result = run(dpo_loss(batch, beta=0.5), logprobs=[-1, -2, -2])
    slope = 0.5 / (1 + exp(margin))
    assert_close(result["dpo/loss"], log(1 + exp(-margin)))
    assert_close(result["logprobs"], [-slope, 0 if columns else -slope, slope])
    assert result["dpo/accuracy"] == 1
