"""The remove-padding decoder layer."""

from megatron.core.transformer import TransformerConfig
from torch import Tensor, nn
from transformers import PreTrainedConfig

from models.families.blueprint import Blueprint
from models.llama.attention import ParallelLlamaAttention
from models.llama.experts import ParallelExperts
from models.llama.experts_beside_mlp import ExpertsBesideMLP
from models.llama.kimi_attention import ParallelKimiAttention
from models.llama.latent_attention import ParallelLatentAttention
from models.llama.layer_inputs import LayerInputBlock
from models.llama.linear_attention import ParallelLinearAttention
from models.llama.mamba import ParallelMamba
from models.llama.mlp import ParallelLlamaMLP
from models.llama.rotary import Rotation
from models.llama.shared import INPUT, Shared
from models.parallel.layers import new_parameter, replicated
from models.parallel.norms import NORMS
from models.parallel.packing import Pack
from models.parallel.shards import constant
from models.sizes import sizes_of

_RECURRENT = {"delta_rule": ParallelLinearAttention, "kda": ParallelKimiAttention, "mamba2": ParallelMamba}


class ParallelLlamaDecoderLayer(nn.Module):
    def __init__(
        self, config: PreTrainedConfig, family: Blueprint, parallel: TransformerConfig, index: int
    ) -> None:
        super().__init__()
        names, hidden, kind = family.names, config.hidden_size, family.layer_type(index)
        name = f"{names.layers}.{index}"
        is_rotated = (
            family.rotary_share and index not in family.unrotated_layers and kind != "linear_attention"
        )
        self.family, self.rotated_as = family, kind if is_rotated else None

        def norm(module: str | None) -> nn.Module:
            if module is None:
                return nn.Identity()
            return NORMS[family.norm](parallel, f"{name}.{module}", hidden, family.norm_eps)

        self.attention: nn.Module | None = None
        if family.has_attention(index):
            self.attention_norm = norm(names.attention_norm)
            self.attention = _attention(config, family, parallel, index)
            self.attention_out_norm = norm(names.attention_out_norm)
        self.mlp: nn.Module | None = None
        if family.has_mlp(index):
            self.mlp_norm = norm(names.mlp_norm)
            self.mlp = _mlp(config, family, parallel, index)
            self.mlp_out_norm = norm(names.mlp_out_norm)
        self.own_input = INPUT, index
        self.input_block = (
            LayerInputBlock(family, parallel, name, hidden) if family.layer_input_width else None
        )
        self.scale: nn.Parameter | None = None
        if names.layer_scale:
            self.scale = constant(
                new_parameter(parallel, f"{name}.{names.layer_scale}", replicated(1, False))
            )

    def forward(
        self,
        hidden: Tensor,  # (tokens / sp, 1, hidden)
        pack: Pack,
        rotation: Rotation | None,
        shared: Shared,
    ) -> Tensor:
        multiplier, attended = self.family.residual_multiplier, hidden
        if self.attention:
            output = self.attention(self.attention_norm(hidden), pack, rotation, shared)
            attended = hidden.add(self.attention_out_norm(output), alpha=multiplier)
        if not self.mlp:
            return attended
        normed = self.mlp_norm(hidden if self.family.parallel_residual else attended)
        output = self.mlp(normed, pack) if isinstance(self.mlp, ParallelExperts) else self.mlp(normed)
        hidden = attended.add(self.mlp_out_norm(output), alpha=multiplier)
        if self.input_block:
            hidden = hidden + self.input_block(hidden, shared[self.own_input])
        return hidden if self.scale is None else hidden * self.scale


def _attention(
    config: PreTrainedConfig, family: Blueprint, parallel: TransformerConfig, index: int
) -> nn.Module:
    name, kind = f"{family.names.layers}.{index}", family.layer_type(index)
    if family.recurrence and kind == "linear_attention":
        return _RECURRENT[family.recurrence.rule](config, family, parallel, name)
    return (ParallelLatentAttention if family.latent else ParallelLlamaAttention)(
        config, family, parallel, index
    )


def _mlp(config: PreTrainedConfig, family: Blueprint, parallel: TransformerConfig, index: int) -> nn.Module:
    names, hidden = family.names, config.hidden_size
    if family.experts and family.has_experts(index):
        return (ExpertsBesideMLP if family.experts.beside_mlp else ParallelExperts)(
            family, parallel, index, hidden
        )
    modules = [f"{names.layers}.{index}.{module}" for module in (*names.mlp_in, names.mlp_out)]
    width = sizes_of(config).mlp_width * (2 if index in family.wide_layers else 1)
    return ParallelLlamaMLP(family, parallel, modules, hidden, width)
