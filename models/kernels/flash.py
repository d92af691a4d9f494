"""FlashAttention. Its two passes are called apart, since autograd would keep the copies of shared keys."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import varlen

from models.kernels.varlen import Inputs, Kernel, Lengths

# The kernels get no lower bound than this for the longest sequence. Version 4 would compile again for
# sequences within one tile, and version 2 would take single queries for decoding.
_SHORTEST_BOUND = 512


class FlashAttention2(Kernel):
    """Torch's own copy, for any card from the A100 on."""

    name = "torch's FlashAttention 2"
    WIDEST, MULTIPLE = 256, 8

    def widths(self, key: int, value: int) -> tuple[int, int]:
        width = max(key, value)
        return (width + -width % self.MULTIPLE,) * 2

    def forward(self, inputs: Inputs, queries: Lengths, keys: Lengths) -> tuple[Tensor, Tensor]:
        bounds = _bounds(queries, keys)
        output, lse, _ = varlen._varlen_attn(*inputs, *bounds, not self.window, self.scale, self._reach())
        return output, lse

    def backward(
        self, inputs: Inputs, queries: Lengths, keys: Lengths, output: Tensor, lse: Tensor, grad: Tensor
    ) -> Inputs:
        options = not self.window, _unused_seed(grad), self.scale, self._reach()
        return varlen._varlen_attn_backward(grad, *inputs, output, lse, *_bounds(queries, keys), *options)

    def _reach(self) -> list[int]:
        """How far a query sees to the left and to the right."""
        return [self.window - 1 if self.window else -1, 0]


class PackagedFlashAttention2(FlashAttention2):
    name = "FlashAttention 2 of the flash-attn package"

    @staticmethod
    def unusable() -> str | None:
        """Why not: it is absent, has only version 4, is too old, or was built for another torch."""
        try:
            from flash_attn.flash_attn_interface import _wrapped_flash_attn_varlen_backward  # noqa: F401
        except (ImportError, OSError) as error:
            return str(error)
        return None

    def forward(self, inputs: Inputs, queries: Lengths, keys: Lengths) -> tuple[Tensor, Tensor]:
        from flash_attn.flash_attn_interface import _wrapped_flash_attn_varlen_forward as forward

        output, lse, *_ = forward(*inputs, *_bounds(queries, keys), **self._options())
        return output, lse

    def backward(
        self, inputs: Inputs, queries: Lengths, keys: Lengths, output: Tensor, lse: Tensor, grad: Tensor
    ) -> Inputs:
        from flash_attn.flash_attn_interface import _wrapped_flash_attn_varlen_backward as backward

        query_grad, key_grad, value_grad = grads = tuple(map(torch.empty_like, inputs))
        options = self._options() | {"deterministic": False, "rng_state": _unused_seed(grad)}
        backward(grad, *inputs, output, lse, *grads, *_bounds(queries, keys), **options)
        return query_grad, key_grad, value_grad

    def _options(self) -> dict[str, Any]:
        left, right = self._reach()
        unused = {"dropout_p": 0.0, "softcap": 0.0, "alibi_slopes": None}
        window = {"causal": True, "window_size_left": left, "window_size_right": right}
        return {"softmax_scale": self.scale, **window, **unused}


class FlashAttention4(Kernel):
    """The copy that comes with vLLM, for Hopper and Blackwell. Each pass is compiled at its first use."""

    name = "vLLM's FlashAttention 4"

    @staticmethod
    def covers(capability: int, key: int, value: int, window: int | None) -> bool:
        """`capability` is the card's major one. The widths are those that the kernel is tuned for."""
        if (key, value) == (256, 256):
            return capability == 9 or (capability == 10 and not window)
        return capability in (9, 10) and (key, value) in ((64, 64), (128, 128), (192, 128))

    def forward(self, inputs: Inputs, queries: Lengths, keys: Lengths) -> tuple[Tensor, Tensor]:
        from vllm.vllm_flash_attn.cute.interface import _flash_attn_fwd

        output, lse, *_ = _flash_attn_fwd(*inputs, return_lse=True, **self._options(queries, keys))
        return output, lse

    def backward(
        self, inputs: Inputs, queries: Lengths, keys: Lengths, output: Tensor, lse: Tensor, grad: Tensor
    ) -> Inputs:
        from vllm.vllm_flash_attn.cute.interface import _flash_attn_bwd

        return _flash_attn_bwd(*inputs, output, grad, lse, **self._options(queries, keys))

    def _options(self, queries: Lengths, keys: Lengths) -> dict[str, Any]:
        names = "cu_seqlens_q", "cu_seqlens_k", "max_seqlen_q", "max_seqlen_k"
        return dict(zip(names, _bounds(queries, keys), strict=True)) | {
            "softmax_scale": self.scale,
            "causal": True,
            "window_size_left": self.window - 1 if self.window else None,
        }


def _bounds(queries: Lengths, keys: Lengths) -> tuple[Tensor, Tensor, int, int]:
    most_queries, most_keys = (max(_SHORTEST_BOUND, *lengths.each) for lengths in (queries, keys))
    return queries.cu_seqlens, keys.cu_seqlens, most_queries, most_keys


def _unused_seed(like: Tensor) -> Tensor:
    """For dropout, which is off."""
    return like.new_zeros(2, dtype=torch.uint64)
