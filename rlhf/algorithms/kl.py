"""Estimators of KL(p || q) from d = log p - log q at tokens drawn from p, and the adaptive coefficient."""

from collections.abc import Callable

from torch import Tensor

MAX_LOG_RATIO = 20.0  # keeps exp() and its gradient finite


def _k3(log_ratio: Tensor) -> Tensor:
    log_ratio = log_ratio.clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO)
    # Uncapped, one token that q finds far likelier than p would outweigh the rest of the update.
    return ((-log_ratio).expm1() + log_ratio).clamp(max=10.0)


KL_ESTIMATORS: dict[str, Callable[[Tensor], Tensor]] = {
    "k1": lambda log_ratio: log_ratio,
    "k2": lambda log_ratio: log_ratio.square() / 2,
    "k3": _k3,
}


def adapted(kl_coef: float, kl: float, target: float) -> float:
    """The proportional controller of Ziegler et al. (2019), which moves by at most 2% a step."""
    return kl_coef * (1 + 0.1 * min(max(kl / target - 1, -0.2), 0.2))
