"""Linear attention by the gated delta rule (Gated DeltaNet), as in Qwen3.5.

Each segment of a pack is run from an empty state, over its ancestors and then itself. So no state passes
from one sequence into the next, and shared prompts and trees need nothing more.
"""

import torch
import torch.nn.functional as F
from megatron.core import parallel_state
from megatron.core.transformer import TransformerConfig
from torch import Tensor, nn
from transformers import PreTrainedConfig

from models.families.blueprint import Blueprint
from models.parallel.attention import to_all_heads, to_all_tokens
from models.parallel.cohorts import plan_cohorts
from models.parallel.layers import ColumnLinear, RowLinear, new_parameter, own_part, stacked_parameter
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
        plan = plan_cohorts(pack, None, inputs.device)
        index = plan.key_index if pack.key_index is None else pack.key_index[plan.key_index]
        rows = [cohort.segments * cohort.keys for cohort in plan.cohorts]
        by_cohort = (each.index_select(0, index).split(rows) for each in (inputs, gates))
        outputs = []
        for cohort, *own in zip(plan.cohorts, *by_cohort, strict=True):
            own_inputs, own_gates = (each.unflatten(0, (cohort.segments, -1)) for each in own)
            output = self._recur(own_inputs, own_gates, filters)[:, -cohort.queries :]
            outputs.append((output.flip(1) if cohort.is_reversed else output).flatten(0, 1))
        return torch.cat(outputs).index_select(0, plan.output_index).view(len(inputs), inputs.shape[1], -1)

    def _recur(self, inputs: Tensor, gates: Tensor, filters: Tensor) -> Tensor:
        """From whole (sequences, length, key heads, ...) to (sequences, length, heads, ...)."""
        # This is flash-linear-attention's kernel where that is installed. The module is slow to import.
        from transformers.models.qwen3_5.modeling_qwen3_5 import torch_chunk_gated_delta_rule

        sizes, channels = self.sizes, inputs.flatten(2).mT
        kernel = filters.flatten(1).T[:, None]
        convolved = F.conv1d(F.pad(channels, (sizes.kernel - 1, 0)), kernel, groups=len(kernel))
        query, key, value = (
            F.silu(convolved).mT.reshape(inputs.shape).tensor_split((sizes.key_dim, 2 * sizes.key_dim), 3)
        )
        query, key = (x.repeat_interleave(sizes.value_heads // sizes.key_heads, 2) for x in (query, key))
        strength, decay = (each.flatten(2) for each in gates.chunk(2, 3))
        value = value.reshape(*query.shape[:3], -1)
        return torch_chunk_gated_delta_rule(
            query, key, value, g=decay, beta=strength, use_qk_l2norm_in_kernel=True
        )[0]
