"""Rotary positions, with transformers' scaled frequencies."""

import torch
from torch import Tensor
from transformers import PreTrainedConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from models.families.blueprint import Blueprint
from models.parallel.compiled import fused
from models.sizes import sizes_of

type Rotation = tuple[Tensor, Tensor]  # cosines and sines, each (tokens, 1, rotated width / 2)


class Rotary:
    def __init__(self, config: PreTrainedConfig, family: Blueprint, layer_type: str) -> None:
        """Some families have other frequencies for each type of layer."""
        config = config.per_layer_config[layer_type] if config.is_heterogeneous else config
        own = {"layer_type": layer_type} if layer_type in config.rope_parameters else {}
        rope = config.rope_parameters[layer_type] if own else config.rope_parameters
        width = (
            family.latent.rotated if family.latent else int(sizes_of(config).head_dim * family.rotary_share)
        )
        if rope["rope_type"] == "default":
            self._frequencies, self._gain = 1 / rope["rope_theta"] ** (torch.arange(0, width, 2) / width), 1.0
        else:
            self._frequencies, self._gain = ROPE_INIT_FUNCTIONS[rope["rope_type"]](config, **own)
        self._axes = torch.tensor(family.mrope.axes(width // 2) if family.mrope else [0])

    def __call__(self, positions: Tensor) -> Rotation:
        """From (tokens,), or for M-RoPE from (tokens, 3)."""
        self._frequencies, self._axes = (x.to(positions.device) for x in (self._frequencies, self._axes))
        positions = positions[:, None] if positions.ndim == 1 else positions.index_select(1, self._axes)
        angles = positions.float()[:, None] * self._frequencies
        return angles.cos() * self._gain, angles.sin() * self._gain


def pairs_apart(pairs: Tensor, rest: Tensor) -> Tensor:
    """A head in the order that `rotate` takes. Scores do not change, as queries and keys get the same."""
    return torch.cat([pairs[:, :, ::2], pairs[:, :, 1::2], rest], 2)


@fused
def rotate(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """Both are (tokens, heads, head_dim). The start of each head is rotated."""

    def rotated(heads: Tensor) -> Tensor:
        half = cos.shape[2]
        first, second, rest = heads.float().tensor_split((half, 2 * half), 2)
        return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], 2).to(heads.dtype)

    return rotated(query), rotated(key)
