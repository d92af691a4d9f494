"""GPTQ checkpoints, dequantised slice by slice as they are read."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from models.errors import UserError

_FORMATS = ("gptq", "gptq_v2")
_COVERED: dict[str, tuple[Any, ...]] = {
    "bits": (4, 8),
    "checkpoint_format": _FORMATS,
    "format": _FORMATS,
    "pack_dtype": ("int32",),
    "is_marlin_format": (False,),
}


def unsupported(quantization: Mapping[str, Any]) -> str | None:
    for key, covered in _COVERED.items():
        value = quantization.get(key)
        if value not in covered and (value is not None or key == "bits"):
            return (
                f"quantization_config.{key} {value!r} is not supported; it can be "
                f"{', '.join(map(str, covered))}. Use such a checkpoint, or the unquantised weights"
            )
    return None


def dequantised(tensors: dict[str, Any], quantization: Mapping[str, Any], transposed: bool) -> dict[str, Any]:
    """The lazy slices, with a `weight` in place of each quantised module's tensors."""
    tensors = dict(tensors)
    for module in [name.removesuffix(".qweight") for name in tensors if name.endswith(".qweight")]:
        try:
            parts = [tensors.pop(f"{module}.{part}") for part in ("qweight", "qzeros", "scales", "g_idx")]
        except KeyError as missing:
            raise UserError(f"the GPTQ weights lack {missing.args[0]}; use a whole checkpoint") from None
        tensors[f"{module}.weight"] = _Weight(module, parts, quantization, transposed)
    return tensors


class _Weight:
    """Stands in for a lazy slice of (outputs, inputs), or of (inputs, outputs) if `transposed`."""

    def __init__(
        self, name: str, parts: list[Any], quantization: Mapping[str, Any], transposed: bool
    ) -> None:
        # (inputs / packed, outputs), (groups, outputs / packed), (groups, outputs), and each input's group
        self._codes, self._zeros, self._scales, self._groups = parts
        self._transposed, (self._inputs,) = transposed, self._groups.get_shape()
        words, self._outputs = self._codes.get_shape()
        self._bits = 32 * words // self._inputs  # a config may give single modules another width
        if self._bits not in _COVERED["bits"]:
            raise UserError(f"{name} is quantised to {self._bits} bits; only 4 and 8 are supported")
        # The first format stores each zero point less one.
        self._zero_offset = "gptq_v2" not in (
            quantization.get("checkpoint_format"),
            quantization.get("format"),
        )

    def get_shape(self) -> list[int]:
        return [self._inputs, self._outputs] if self._transposed else [self._outputs, self._inputs]

    def __getitem__(self, index: tuple[slice, ...]) -> Tensor:
        first, second = (*index, slice(None), slice(None))[:2]
        inputs, outputs = (first, second) if self._transposed else (second, first)
        start, stop, _ = inputs.indices(self._inputs)
        packed = 32 // self._bits
        words = self._codes[start // packed : -(-stop // packed), outputs]
        codes = self._unpack(words.T).T[start % packed :][: stop - start]
        zeros = (self._unpack(self._zeros[:])[:, outputs] + self._zero_offset) % 2**self._bits
        groups = self._groups[inputs].long()
        weight = (codes - zeros[groups]) * self._scales[:, outputs].float()[groups]
        return weight if self._transposed else weight.T

    def _unpack(self, words: Tensor) -> Tensor:
        """Along the last dimension, the lowest bits first."""
        shifts = torch.arange(0, 32, self._bits, dtype=torch.int32)
        return ((words[..., None] >> shifts) & (2**self._bits - 1)).flatten(-2)
