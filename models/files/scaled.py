"""Checkpoints in FP8 or MXFP4, with a scale for each block, dequantised slice by slice as they are read."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from models.errors import UserError

# How a scale's name ends, and in its place its weight's. `_inv` or not, the weight is multiplied by it.
_SCALES = {"_scale_inv": "", ".weight_scale": ".weight", ".scale": ".weight"}
_OF_ACTIVATIONS = (".activation_scale", ".input_scale", ".k_scale", ".v_scale")
_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)  # a fourth bit is the sign
_FP4_BLOCK = 32


def is_fp8(stored: Any) -> bool:
    return stored.get_dtype().startswith("F8_")


def from_fp8(tensors: dict[str, Any], quantization: Mapping[str, Any]) -> dict[str, Any]:
    """The lazy slices without the scales, and with each weight that has one dequantised."""
    plain = {name: stored for name, stored in tensors.items() if not name.endswith(_OF_ACTIVATIONS)}
    for name, scales in tensors.items():
        for ending, replacement in _SCALES.items():
            weight = name.removesuffix(ending) + replacement
            codes = tensors.get(weight) if name.endswith(ending) else None
            if codes is not None and (is_fp8(codes) or codes.get_dtype() == "I8"):
                plain[weight] = _Blocks(weight, codes, scales, quantization.get("weight_block_size"))
                del plain[name]
    return plain


def from_mxfp4(tensors: dict[str, Any]) -> dict[str, Any]:
    """The lazy slices, with gpt-oss's experts in place of their blocks and scales."""
    plain = dict(tensors)
    for weight in [name.removesuffix("_blocks") for name in tensors if name.endswith("_blocks")]:
        codes, scales = plain.pop(f"{weight}_blocks"), plain.pop(f"{weight}_scales", None)
        if scales is None or codes.get_shape() != [*scales.get_shape(), _FP4_BLOCK // 2]:
            raise UserError(f"{weight}_scales is missing or does not fit its blocks; use a whole checkpoint")
        plain[weight] = _Experts(codes, scales)
    return plain


class _Blocks:
    """Stands in for a lazy slice of (..., rows, columns). The last blocks of each may be smaller."""

    def __init__(self, name: str, codes: Any, scales: Any, block: Sequence[int] | None) -> None:
        self._codes, self._scales = codes, scales
        self._packed = 1 if is_fp8(codes) else 2  # DeepSeek-V4's experts have two FP4 values in a byte
        *self._stack, rows, width = codes.get_shape()
        self._size = rows, width * self._packed
        self._block = (1, _FP4_BLOCK) if self._packed == 2 else block or self._size
        self._grid = [-(-size // each) for size, each in zip(self._size, self._block, strict=True)]
        stated = scales.get_shape()
        if stated != self._stack + self._grid and (
            self._stack or self._grid != [1, 1] or stated not in ([], [1])
        ):
            raise UserError(
                f"the scales of {name} have the shape {stated}, which does not fit "
                f"quantization_config.weight_block_size {block}"
            )

    def get_shape(self) -> list[int]:
        return [*self._stack, *self._size]

    def __getitem__(self, index: tuple[Any, ...]) -> Tensor:
        *stack, rows, columns = _in_full(index, len(self._stack) + 2)
        row_ids, column_ids = torch.arange(self._size[0])[rows], torch.arange(self._size[1])[columns]
        if self._packed == 1:
            values = self._codes[(*stack, rows, columns)].float()
        else:
            values = _from_fp4(self._codes[(*stack, rows)])[..., columns]
        scales = _as_factors(self._scales[tuple(stack)])
        scales = torch.atleast_2d(scales)[..., row_ids // self._block[0], :]
        return values.mul_(scales[..., column_ids // self._block[1]])


class _Experts:
    """Stands in for a lazy slice of (experts, inputs, outputs), in bfloat16, which holds MXFP4 exactly."""

    def __init__(self, codes: Any, scales: Any) -> None:
        self._codes, self._scales = codes, scales  # (experts, outputs, blocks, 16) and the same without 16

    def get_shape(self) -> list[int]:
        experts, outputs, blocks = self._scales.get_shape()
        return [experts, blocks * _FP4_BLOCK, outputs]

    def __getitem__(self, index: tuple[slice, ...]) -> Tensor:
        experts, inputs, outputs = _in_full(index, 3)

        def read(expert: int) -> Tensor:
            blocks = _from_fp4(self._codes[expert, outputs])
            blocks *= _as_factors(self._scales[expert, outputs])[..., None]
            return blocks.flatten(1)[:, inputs].T.bfloat16()

        return torch.stack([read(expert) for expert in range(self.get_shape()[0])[experts]])


def _in_full(index: tuple[Any, ...], dimensions: int) -> tuple[Any, ...]:
    return (*index, *[slice(None)] * (dimensions - len(index)))


def _from_fp4(codes: Tensor) -> Tensor:
    """Twice as wide in the last dimension, with each byte's lower half first."""
    values = torch.tensor([*_E2M1, *(-each for each in _E2M1)])
    pairs = torch.cartesian_prod(values, values).flip(1)
    return pairs[codes.view(torch.uint8).int()].flatten(-2)


def _as_factors(scales: Tensor) -> Tensor:
    """A byte is a biased exponent."""
    return (scales.view(torch.float8_e8m0fnu) if scales.dtype == torch.uint8 else scales).float()
