"""The top-k estimators against their papers' formulas, by enumeration on a vocabulary of six."""

import pytest
import torch

from rlhf.algorithms.top_k import DIVERGENCES, divergence
from tests.rlhf.algorithms.cases import algorithm, assert_close, batch_of

LOGITS = torch.tensor([1.0, -0.5, 0.3, 2.0, -2.0, 0.0])
OTHER = torch.tensor([0.05, 0.35, 0.1, 0.25, 0.22, 0.03])  # the sampler, or the teacher
POLICY = LOGITS.softmax(0)
SCORES = torch.eye(6) - POLICY  # row y is the gradient of log p(y) by the logits
WEIGHTS = {  # the settings, and the paper's f for them
    "plain": ({"sampler_cap": None}, torch.ones_like),
    "truncated": ({"sampler_cap": 1.5}, lambda r: r.clamp(max=1.5)),
    "masked": ({"sampler_cap": 5, "sampler_mask": (0.5, 5)}, lambda r: r * ((r >= 0.5) & (r <= 5))),
}


def updates(k, advantages, **keys):
    """(6, 6): the update of the logits, for each token that the sampler may draw."""
    top, logits = OTHER.topk(k), LOGITS.repeat(6, 1).requires_grad_()
    batch = batch_of([1] * 6, advantages=advantages, mask=[1] * 6, sampler_logprobs=OTHER.log())
    batch = batch.with_per_token(
        sampler_top_ids=top.indices.repeat(6, 1), sampler_top_logprobs=top.values.log().repeat(6, 1)
    )
    sent, loss = algorithm("score_centering", **keys).policy_loss(batch, 0.0)
    logprobs = logits.log_softmax(1)
    outputs = {
        "logprobs": logprobs.diag(),
        "entropy": torch.zeros(6),
        "logprobs_at_sampler_top_ids": logprobs[:, top.indices],
    }
    return -6 * torch.autograd.grad(loss(outputs, sent)[0], logits)[0]


@pytest.mark.parametrize("k", [1, 3, 6])
@pytest.mark.parametrize("weights", WEIGHTS)
def test_score_centering_subtracts_the_samplers_mean_score(k, weights):
    """Outside its top k, the paper's sampler is the policy, scaled to the mass that is left."""
    (keys, f), advantages = WEIGHTS[weights], torch.tensor([1.0, -2.0, 0.5, 3.0, -1.0, 2.0])
    is_head = OTHER.topk(k).values[-1] <= OTHER
    modelled = OTHER.where(is_head, POLICY * OTHER[~is_head].sum() / POLICY[~is_head].sum())
    mean_score = (modelled * f(POLICY / modelled)) @ SCORES
    expected = advantages[:, None] * (f(POLICY / OTHER)[:, None] * SCORES - mean_score)
    assert_close(updates(k, advantages, **keys), expected)


def test_score_centering_leaves_the_covariance_and_no_drift():
    rewards = torch.tensor([5.0, 4.0, 5.0, 7.0, 4.5, 5.0])
    covariance = (OTHER * (rewards - OTHER @ rewards)) @ (SCORES - OTHER @ SCORES)
    assert_close(OTHER @ updates(6, rewards, sampler_cap=None), covariance)
    assert_close(OTHER @ updates(6, torch.ones(6), sampler_cap=None), torch.zeros(6))
    assert (OTHER @ SCORES).abs().max() > 0.2  # the drift of a plain policy gradient


def by_definition(name, policy, teacher):
    def kl(p, q):
        return (p * (p / q).log()).sum()

    mixture = (policy + teacher) / 2
    return {
        "reverse": kl(policy, teacher),
        "forward": kl(teacher, policy),
        "jensen_shannon": (kl(policy, mixture) + kl(teacher, mixture)) / 2,
    }[name]


@pytest.mark.parametrize("name", DIVERGENCES)
def test_a_divergence_merges_the_other_tokens_and_grows_with_k(name):
    values = []
    for k in range(1, 7):
        logits, (_, top) = LOGITS.clone().requires_grad_(), OTHER.topk(k)
        rest = [at for at in range(6) if at not in top]
        merged = (
            torch.stack([*x[top], *([x[rest].sum()] if rest else [])]) for x in (logits.softmax(0), OTHER)
        )
        ours = divergence(name, logits.log_softmax(0)[None, top], OTHER.log()[None, top])[0]
        theirs = by_definition(name, *merged)
        assert_close(ours, theirs)
        assert_close(*(torch.autograd.grad(each, logits)[0] for each in (ours, theirs)))
        values.append(ours.item())
    assert values[:5] == sorted(values[:5])
    assert values[5] == pytest.approx(by_definition(name, POLICY, OTHER).item(), abs=1e-5)
