"""Llama as a pipeline stage."""

from functools import cached_property

from torch import Tensor, nn
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

from models.llama.attention import Rotation
from models.llama.layer import DecoderLayer
from models.parallel.layers import RMSNorm
from models.parallel.stage import Stage


class Model(Stage):
    embedding_name = "model.embed_tokens.weight"
    head_name = "lm_head.weight"

    def build_layer(self, index: int) -> nn.Module:
        return DecoderLayer(self.architecture, self.config, f"model.layers.{index}")

    def build_final_norm(self) -> nn.Module:
        return RMSNorm(
            self.config, "model.norm", self.architecture.hidden_size, self.architecture.rms_norm_eps
        )

    def encode_positions(self, positions: Tensor) -> Rotation:
        angles = positions.float()[:, None, None] * self._frequencies
        return angles.cos(), angles.sin()

    @cached_property
    def _frequencies(self) -> Tensor:
        return LlamaRotaryEmbedding(self.architecture).inv_freq.to(next(self.parameters()).device)
