"""Linear attention by the gated delta rule (Gated DeltaNet), as in Qwen3.5.

A response starts from the state that its prompt left, and a branch of a tree from its parent's.
"""

import torch
import torch.nn.functional as F
from megatron.core import parallel_state
from megatron.core.transformer import TransformerConfig
from torch import Tensor, nn
from transformers import PreTrainedConfig

from models.families.blueprint import Blueprint
from models.kernels.choice import delta_rule_kernel
from models.kernels.delta_rule import Steps
from models.parallel.attention import to_all_heads, to_all_tokens
from models.parallel.compiled import fused
from models.parallel.layers import ColumnLinear, RowLinear, new_parameter, own_part, stacked_parameter
from models.parallel.levels import plan_levels
from models.parallel.norms import RMSNorm
from models.parallel.packing import Pack
from models.parallel.spans import split, stacked


class ParallelLinearAttention(nn.Module):
    """Ranks divide the key heads, and each of those brings its value heads along."""

    def __init__(
        self, config: PreTrainedConfig, family: Blueprint, parallel: TransformerConfig, layer: str
    ) -> None:
        super().__init__()
        assert family.delta_net
        sizes = self.sizes = family.delta_net
        name, hidden, key_heads = f"{layer}.linear_attn", config.hidden_size, own_part(sizes.key_heads)
        heads = key_heads * (sizes.value_heads // sizes.key_heads)
        keys, values = key_heads * sizes.key_dim, heads * sizes.value_dim
        qkv = stacked(keys, keys, values)
        spans = [(f"{name}.in_proj_qkv", span) for span in qkv]
        spans += [(f"{name}.in_proj_b", heads), (f"{name}.in_proj_a", heads), (f"{name}.in_proj_z", values)]
        self.key_heads, self.widths = len(key_heads), [len(span) for _, span in spans]
        self.inputs = ColumnLinear(parallel, hidden, spans, False)
        self.filters = stacked_parameter(
            parallel, [(f"{name}.conv1d.weight", x) for x in qkv], 1, sizes.kernel
        )
        self.log_decay = new_parameter(parallel, f"{name}.A_log", heads)
        self.step_bias = new_parameter(parallel, f"{name}.dt_bias", heads)
        is_divided = parallel.tensor_model_parallel_size > 1
        self.norm = RMSNorm(parallel, f"{name}.norm", sizes.value_dim, family.norm_eps, is_divided)
        self.out = RowLinear(parallel, f"{name}.out_proj", values, hidden, False)

    def forward(self, hidden: Tensor, pack: Pack, rotation: None) -> Tensor:
        *qkv, strength, step, gate = self.inputs(hidden)[:, 0].split(self.widths, 1)
        decay = -self.log_decay.float().exp() * F.softplus(step.float() + self.step_bias)
        inputs, gates = self._by_key_head(*qkv), self._by_key_head(strength.float().sigmoid(), decay)
        filters = self._by_key_head(*self.filters[:, 0].T.split(self.widths[:3], 1))

        group = parallel_state.get_context_parallel_group()
        if group.size() == 1:
            output = self._mix(inputs, gates, filters, pack)
        else:
            shares = [len(each) for each in split(self.key_heads, group.size())]
            inputs, gates = (to_all_tokens(each.split(shares, 1)) for each in (inputs, gates))
            output = to_all_heads(
                self._mix(inputs, gates, filters.split(shares, 1)[group.rank()], pack), shares
            )
        output = self.norm(output.view(len(output), -1, self.sizes.value_dim)).flatten(1)
        return self.out((output * F.silu(gate))[:, None])

    def _by_key_head(self, *parts: Tensor) -> Tensor:
        """(rows, key heads, each one's share of all the parts)"""
        return torch.cat([part.unflatten(1, (self.key_heads, -1)) for part in parts], 2)

    def _mix(self, inputs: Tensor, gates: Tensor, filters: Tensor, pack: Pack) -> Tensor:
        """(tokens, key heads, the outputs of each one's value heads)"""
        sizes, rule = self.sizes, delta_rule_kernel(inputs.is_cuda, inputs.dtype)
        plan = pack.segments.planned(plan_levels, sizes.kernel, inputs.device)
        convolved = _convolve(inputs, plan.recent, filters[None].contiguous())
        query, key, value = convolved.split([width // self.key_heads for width in self.widths[:3]], 2)
        strength, decay = (each.flatten(1) for each in gates.index_select(0, plan.recent[:, -1]).chunk(2, 2))
        steps = Steps(query, key, value.reshape(len(value), -1, sizes.value_dim), decay, strength)
        rows = [sum(level.lengths.each) for level in plan.levels]
        outputs: list[Tensor] = []
        states: Tensor | None = None
        for level, *own in zip(plan.levels, *(each.split(rows) for each in steps), strict=True):
            firsts = None if states is None else states.index_select(0, level.parents)
            output, states = rule(Steps(*own), level.lengths, firsts)
            outputs.append(output)
        return torch.cat(outputs).index_select(0, plan.places).view(*inputs.shape[:2], -1)


@fused
def _convolve(inputs: Tensor, recent: Tensor, filters: Tensor) -> Tensor:
    """The activated convolution over the rows `recent` (tokens, kernel) of `inputs` (tokens, heads, width).

    `filters` is (1, kernel, heads, width), since the first size of a fused function's input is not fixed.
    """
    taps = inputs.float()[recent] * (recent >= 0)[:, :, None, None]
    return F.silu((taps * filters).sum(1)).to(inputs.dtype)
