"""Kimi Linear's latent attention on a CPU. vLLM 0.26 runs only DeepSeek's as plain attention."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from workers.vllm_internals import Attention


def install() -> None:
    """Before the model is built."""
    from workers.vllm_internals import kimi_linear

    vars(kimi_linear)["MultiHeadLatentAttentionWrapper"] = _ExpandedAttention


class _ExpandedAttention(nn.Module):
    """Caches each head's keys, and its values padded to the same width. Nothing is rotated."""

    def __init__(
        self,
        hidden: int,
        heads: int,
        scale: float,
        own_width: int,  # of a key; the heads share the rest
        shared_width: int,
        value_width: int,
        query_rank: None,
        latent_width: int,
        layers: Any,
        cache_config: Any,
        quant_config: Any,
        prefix: str,
    ) -> None:
        super().__init__()
        self.layers, self.heads = layers, heads
        self.stored, self.expanded = [latent_width, shared_width], [own_width, value_width]
        options = {"cache_config": cache_config, "quant_config": quant_config, "prefix": f"{prefix}.attn"}
        self.attn = Attention(heads, own_width + shared_width, scale, **options)

    def forward(self, positions: Tensor, hidden: Tensor) -> Tensor:
        layers, shape = self.layers, (len(hidden), self.heads, -1)
        latent, shared = layers.kv_a_proj_with_mqa(hidden)[0].split(self.stored, 1)
        key, value = layers.kv_b_proj(layers.kv_a_layernorm(latent))[0].view(shape).split(self.expanded, 2)
        key = torch.cat([key, shared[:, None].expand(shape)], 2)
        padded = F.pad(value, (0, key.shape[2] - value.shape[2]))
        output = self.attn(layers.q_proj(hidden)[0], key.flatten(1), padded.flatten(1))
        return layers.o_proj(output.view(shape)[:, :, : value.shape[2]].flatten(1))[0]
