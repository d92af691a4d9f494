"""The sizes that decide layouts and caches, under one spelling for any transformers config."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from transformers import PreTrainedConfig


@dataclass(frozen=True)
class Sizes:
    heads: int
    kv_heads: int
    head_dim: int
    mlp_width: int


def sizes_of(config: "PreTrainedConfig") -> Sizes:
    def stated(*names: str) -> Any:
        return next(filter(None, (getattr(config, name, None) for name in names)), None)

    heads, hidden = config.num_attention_heads, config.hidden_size
    return Sizes(
        heads,
        kv_heads=stated("num_key_value_heads") or (1 if stated("multi_query") else heads),
        head_dim=stated("qk_head_dim", "head_dim") or hidden // heads,
        mlp_width=stated("intermediate_size", "ffn_dim", "n_inner") or 4 * hidden,
    )
