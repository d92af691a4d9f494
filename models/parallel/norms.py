"""Norms. Where a weight is whole on every rank, its gradient is summed under sequence parallelism."""

from collections.abc import Callable
from functools import partial

import torch.nn.functional as F
from megatron.core import tensor_parallel
from megatron.core.transformer import TransformerConfig
from torch import Tensor, nn

from models.parallel.compiled import fused
from models.parallel.layers import new_parameter, replicated
from models.parallel.spans import Span


class RMSNorm(nn.Module):
    def __init__(
        self,
        parallel: TransformerConfig,
        name: str,
        size: int,
        eps: float,
        partial: bool = False,
        offset: float = 0.0,
    ) -> None:
        """`partial` says that ranks see different inputs even without sequence parallelism.

        The gain is `offset + weight`.
        """
        super().__init__()
        span = replicated(size, partial or parallel.sequence_parallel)
        self.weight, self.eps, self.offset = new_parameter(parallel, f"{name}.weight", span), eps, offset

    def forward(self, hidden: Tensor) -> Tensor:
        if self.offset:
            return _offset_rms_norm(hidden, self.weight, self.eps, self.offset)
        return rms_norm(hidden, self.weight, self.eps)


class HeadsRMSNorm(nn.Module):
    """One norm over the heads of all tensor-parallel ranks, of which this one holds a span."""

    def __init__(self, parallel: TransformerConfig, name: str, span: Span, eps: float) -> None:
        super().__init__()
        self.weight, self.eps, self._span = new_parameter(parallel, f"{name}.weight", span), eps, span

    def forward(self, heads: Tensor) -> Tensor:  # (tokens, heads, head_dim)
        squares = _squares(heads) * self._span.owner  # a copied head counts once
        squares = tensor_parallel.reduce_from_tensor_model_parallel_region(squares)
        squares = tensor_parallel.copy_to_tensor_model_parallel_region(squares)
        return _scaled(heads, (squares / self._span.whole + self.eps).rsqrt(), self.weight)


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


NORMS: dict[str, Callable[..., nn.Module]] = {
    "rms": RMSNorm,
    "rms_plus_one": partial(RMSNorm, offset=1.0),
    "layer": LayerNorm,
    "layer_plus_one": partial(LayerNorm, offset=1.0),
}


@fused
def rms_norm(hidden: Tensor, weight: Tensor | None, eps: float) -> Tensor:
    return F.rms_norm(hidden, hidden.shape[-1:], weight, eps)


@fused
def _offset_rms_norm(hidden: Tensor, weight: Tensor, eps: float, offset: float) -> Tensor:
    return F.rms_norm(hidden.float(), weight.shape, weight.float() + offset, eps).to(hidden.dtype)


@fused
def _squares(heads: Tensor) -> Tensor:
    return heads.float().square().sum((1, 2), keepdim=True)


@fused
def _scaled(heads: Tensor, scale: Tensor, weight: Tensor) -> Tensor:
    return (heads.float() * scale * weight.view(heads.shape[1:])).to(heads.dtype)


@fused
def _layer_norm(hidden: Tensor, weight: Tensor, bias: Tensor, eps: float, offset: float) -> Tensor:
    gain = weight.float() + offset
    return F.layer_norm(hidden.float(), weight.shape, gain, bias.float(), eps).to(hidden.dtype)
