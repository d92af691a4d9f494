"""Kimi Delta Attention (KDA): linear attention in which each channel of a key decays at a rate of its own."""

import copy

import torch.nn.functional as F
from megatron.core.transformer import TransformerConfig
from torch import Tensor
from transformers import PreTrainedConfig

from models.families.blueprint import Blueprint
from models.llama.recurrent import RecurrentLayer
from models.parallel.compiled import fused
from models.parallel.layers import (
    ColumnLinear,
    RowLinear,
    join_parts,
    new_parameter,
    own_part,
    replicated,
    stacked_parameter,
)
from models.parallel.norms import RMSNorm
from models.parallel.packing import Pack


class ParallelKimiAttention(RecurrentLayer):
    """The decay and the output's gate each come through a bottleneck as wide as a head."""

    def __init__(
        self, config: PreTrainedConfig, family: Blueprint, parallel: TransformerConfig, layer: str
    ) -> None:
        super().__init__(family)
        sizes, name, hidden, keys = self.sizes, f"{layer}.self_attn", config.hidden_size, self.keys
        self.bottleneck, is_divided = own_part(sizes.key_dim), parallel.tensor_model_parallel_size > 1
        spans = [*((f"{each}_proj", keys) for each in "qkv"), ("b_proj", self.heads)]
        spans += [("f_a_proj", self.bottleneck), ("g_a_proj", self.bottleneck)]
        self.widths = [len(span) for _, span in spans]
        self.inputs = ColumnLinear(parallel, hidden, [(f"{name}.{x}", span) for x, span in spans], False)
        joined = copy.copy(parallel)  # every rank has all tokens of a bottleneck
        joined.sequence_parallel = False
        self.step_up = ColumnLinear(joined, sizes.key_dim, [(f"{name}.f_b_proj", keys)], False)
        self.gate_up = ColumnLinear(joined, sizes.key_dim, [(f"{name}.g_b_proj", keys)], False)
        filters = [(f"{name}.{each}_conv1d.weight", keys) for each in "qkv"]
        self.filters = stacked_parameter(parallel, filters, 1, sizes.kernel)
        whole = replicated(1, is_divided)  # it is stored as (1, 1, heads, 1)
        self.log_decay = new_parameter(parallel, f"{name}.A_log", whole, 1, sizes.key_heads, 1)
        self.step_bias = new_parameter(parallel, f"{name}.dt_bias", keys)
        self.norm = RMSNorm(parallel, f"{name}.o_norm", sizes.value_dim, family.norm_eps, is_divided)
        self.out = RowLinear(parallel, f"{name}.o_proj", self.values, hidden, False)

    def forward(self, hidden: Tensor, pack: Pack, *_: object) -> Tensor:
        *qkv, strength, step, gate = self.inputs(hidden).split(self.widths, 2)
        step = self.step_up(join_parts(step, self.bottleneck))
        gate = self.gate_up(join_parts(gate, self.bottleneck))
        decay = _decay(step, self.step_bias, self.log_decay[0, :, self.heads.start : self.heads.stop])
        output = self.norm(self.recur(pack, qkv, decay, strength.float().sigmoid(), self.filters.chunk(3)))
        return self.out(output.view_as(gate) * gate.sigmoid())


@fused
def _decay(step: Tensor, bias: Tensor, log_rate: Tensor) -> Tensor:
    """(tokens, heads, key width), from a rate of (1, heads, 1)."""
    return -log_rate.float().exp() * F.softplus(step.float() + bias).view(len(step), log_rate.shape[1], -1)
