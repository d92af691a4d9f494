"""Rotary positions, with transformers' scaled frequencies."""

import torch
from torch import Tensor
from transformers import PreTrainedConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from models.sizes import sizes_of

type Rotation = tuple[Tensor, Tensor]  # cosines and sines, each (tokens, 1, rotated width / 2)


class Rotary:
    def __init__(self, config: PreTrainedConfig, share: float) -> None:
        rope, width = config.rope_parameters, int(sizes_of(config).head_dim * share)
        if rope["rope_type"] == "default":
            self._frequencies, self._gain = 1 / rope["rope_theta"] ** (torch.arange(0, width, 2) / width), 1.0
        else:
            self._frequencies, self._gain = ROPE_INIT_FUNCTIONS[rope["rope_type"]](config)

    def __call__(self, positions: Tensor) -> Rotation:
        self._frequencies = self._frequencies.to(positions.device)
        angles = positions.float()[:, None, None] * self._frequencies
        return angles.cos() * self._gain, angles.sin() * self._gain
