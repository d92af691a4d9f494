"""Loss terms on the log-probs of k tokens at each position. Inputs are (tokens, k), and -inf is no token."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

_LEAST_TAIL = 1e-6  # float32 cannot tell a smaller rest of the probability from rounding


def _kl(first: Tensor, second: Tensor) -> Tensor:
    return first.exp() * (first - second)


def _jensen_shannon(policy: Tensor, teacher: Tensor) -> Tensor:
    mixture = torch.logaddexp(policy, teacher) - math.log(2)
    return (_kl(policy, mixture) + _kl(teacher, mixture)) / 2


DIVERGENCES: dict[str, Callable[[Tensor, Tensor], Tensor]] = {  # each outcome's term, from two log-probs
    "reverse": _kl,
    "forward": lambda policy, teacher: _kl(teacher, policy),
    "jensen_shannon": _jensen_shannon,
}


def divergence(name: str, policy: Tensor, teacher: Tensor) -> Tensor:
    """At each position, between two distributions over k + 1 outcomes: the k tokens, and all the others.

    Merging outcomes never raises a divergence, so this grows with k towards that of the whole vocabulary.
    """
    is_token = policy.isfinite() & teacher.isfinite()  # a teacher may have tokens that the policy lacks
    policy, teacher = policy.where(is_token, 0), teacher.where(is_token, 0)
    tails = (_tail(each.exp() * is_token).log() for each in (policy, teacher))
    return DIVERGENCES[name](policy, teacher).sum(1) + DIVERGENCES[name](*tails)


def expected_score(policy: Tensor, sampler: Tensor, weight: Callable[[Tensor], Tensor]) -> Tensor:
    """A value whose gradient is the sampler's expectation of `weight(log-ratio)` times the policy's score.

    Beyond its k tokens the sampler is taken to be proportional to the policy. The policy's own scores
    average to 0, so that rest comes down to a term on the k tokens (Marek and Ryabinin, 2026).
    """
    is_token = policy.isfinite() & sampler.isfinite()
    policy, sampler = policy.where(is_token, 0), sampler.where(is_token, 0)
    own, samplers = policy.detach().exp() * is_token, sampler.exp() * is_token
    tail_ratio = (_tail(samplers) / _tail(own))[:, None]
    factors = samplers * weight(policy.detach() - sampler) - own * tail_ratio * weight(-tail_ratio.log())
    return (factors * policy).sum(1)


def _tail(probabilities: Tensor) -> Tensor:
    return (1 - probabilities.sum(1)).clamp(min=_LEAST_TAIL)
