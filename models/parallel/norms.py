"""Norms. Their weights are whole on every rank, so under sequence parallelism their gradients are summed."""

from collections.abc import Callable
from functools import partial

import torch.nn.functional as F
from megatron.core.transformer import TransformerConfig
from torch import Tensor, nn

from models.parallel.compiled import fused
from models.parallel.layers import new_parameter, replicated


class RMSNorm(nn.Module):
    def __init__(
        self, parallel: TransformerConfig, name: str, size: int, eps: float, partial: bool = False
    ) -> None:
        """`partial` says that ranks see different inputs even without sequence parallelism."""
        super().__init__()
        span = replicated(size, partial or parallel.sequence_parallel)
        self.weight, self.eps = new_parameter(parallel, f"{name}.weight", span), eps

    def forward(self, hidden: Tensor) -> Tensor:
        return _rms_norm(hidden, self.weight, self.eps)


class LayerNorm(nn.Module):
    """Computes in float32, where the gain `offset + weight` keeps a small weight's digits."""

    def __init__(
        self, parallel: TransformerConfig, name: str, size: int, eps: float, offset: float = 0.0
    ) -> None:
        super().__init__()
        span = replicated(size, parallel.sequence_parallel)
        self.weight = new_parameter(parallel, f"{name}.weight", span)
        self.bias = new_parameter(parallel, f"{name}.bias", span)
        self.eps, self.offset = eps, offset

    def forward(self, hidden: Tensor) -> Tensor:
        return _layer_norm(hidden, self.weight, self.bias, self.eps, self.offset)


NORMS: dict[str, Callable[[TransformerConfig, str, int, float], nn.Module]] = {
    "rms": RMSNorm,
    "layer": LayerNorm,
    "layer_plus_one": partial(LayerNorm, offset=1.0),
}


@fused
def _rms_norm(hidden: Tensor, weight: Tensor, eps: float) -> Tensor:
    return F.rms_norm(hidden, weight.shape, weight, eps)


@fused
def _layer_norm(hidden: Tensor, weight: Tensor, bias: Tensor, eps: float, offset: float) -> Tensor:
    gain = weight.float() + offset
    return F.layer_norm(hidden.float(), weight.shape, gain, bias.float(), eps).to(hidden.dtype)
