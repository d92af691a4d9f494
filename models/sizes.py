"""The sizes that decide layouts and caches, under one spelling for any transformers config."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

_WITHOUT_POSITIONS = 2**17  # BLOOM and Mamba have no limit of their own, and an engine needs one


@dataclass(frozen=True)
class Sizes:
    heads: int
    kv_heads: int
    head_dim: int
    mlp_width: int


def sizes_of(config: "PreTrainedConfig", layer: int = 0) -> Sizes:
    """Of this layer, in a model whose layers differ."""
    config = config.per_layer_config[layer] if config.is_heterogeneous else config

    def stated(*names: str) -> Any:
        return next(filter(None, (getattr(config, name, None) for name in names)), None)

    hidden, mlp_width = config.hidden_size, stated("intermediate_size", "ffn_dim", "n_inner")
    heads = stated("num_attention_heads", "num_heads") or hidden  # in Mamba, each channel is on its own
    return Sizes(
        heads,
        kv_heads=stated("num_key_value_heads") or (1 if stated("multi_query") else heads),
        head_dim=stated("qk_head_dim", "head_dim") or hidden // heads,
        mlp_width=max(mlp_width) if isinstance(mlp_width, list) else mlp_width or 4 * hidden,
    )


def sizes_by_layer(config: "PreTrainedConfig") -> list[Sizes]:
    if not config.is_heterogeneous:
        return [sizes_of(config)] * config.num_hidden_layers
    return [sizes_of(config, layer) for layer in range(config.num_hidden_layers)]


def context_of(config: "PreTrainedConfig") -> int:
    """The most tokens that the model reads."""
    stated = (getattr(config, name, None) for name in ("max_position_embeddings", "max_seq_len"))
    return next(filter(None, stated), _WITHOUT_POSITIONS)


def is_mixture(config: "PreTrainedConfig") -> bool:
    """Whether the config counts experts, with or without a port."""
    names = ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts")
    return any(
        getattr(each, x, None) for each in (config, getattr(config, "ffn_config", None)) for x in names
    )
