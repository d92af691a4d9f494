"""A Mamba-2 layer. Its groups are key heads, whose C and B are the queries and keys. Its x are the values."""

import torch.nn.functional as F
from megatron.core.transformer import TransformerConfig
from torch import Tensor, nn
from transformers import PreTrainedConfig

from models.families.blueprint import Blueprint
from models.kernels.recurrence import Rule
from models.llama.recurrent import RecurrentLayer
from models.parallel.compiled import fused
from models.parallel.layers import ColumnLinear, RowLinear, new_parameter, stacked_parameter
from models.parallel.mamba_scan import scan
from models.parallel.packing import Pack
from models.parallel.spans import stacked


class ParallelMamba(RecurrentLayer):
    def __init__(
        self, config: PreTrainedConfig, family: Blueprint, parallel: TransformerConfig, layer: str
    ) -> None:
        super().__init__(family)
        sizes, name, hidden, self.eps = self.sizes, f"{layer}.mixer", config.hidden_size, family.norm_eps
        convolved = stacked(self.values, self.keys, self.keys)
        spans = stacked(self.values, self.values, self.keys, self.keys, self.heads)
        self.widths = [len(span) for span in spans]
        self.inputs = ColumnLinear(parallel, hidden, [(f"{name}.in_proj", x) for x in spans], sizes.bias)
        self.filters = stacked_parameter(
            parallel, [(f"{name}.conv1d.weight", x) for x in convolved], 1, sizes.kernel
        )
        self.filter_bias: nn.Parameter | None = None
        if sizes.filter_bias:
            self.filter_bias = stacked_parameter(parallel, [(f"{name}.conv1d.bias", x) for x in convolved])
        self.log_decay = new_parameter(parallel, f"{name}.A_log", self.heads)
        self.step_bias = new_parameter(parallel, f"{name}.dt_bias", self.heads)
        self.skip = new_parameter(parallel, f"{name}.D", self.heads)
        self.gain = new_parameter(parallel, f"{name}.norm.weight", self.values)
        self.out = RowLinear(parallel, f"{name}.out_proj", self.values, hidden, sizes.bias)

    def kernel_for(self, inputs: Tensor) -> Rule:
        return scan

    def forward(self, hidden: Tensor, pack: Pack, *_: object) -> Tensor:
        gate, *convolved, step = self.inputs(hidden)[:, 0].split(self.widths, 1)
        # transformers 5.17 clamps it at `time_step_min`, which the models' own code and vLLM do not.
        step = F.softplus(step.float() + self.step_bias)
        decay = -self.log_decay.float().exp() * step
        filters = self.filters.split(self.widths[1:4])
        biases = () if self.filter_bias is None else self.filter_bias.split(self.widths[1:4])
        output = self.recur(pack, convolved[::-1], decay, step, filters[::-1], biases[::-1], self.skip)
        output = output.view(len(output), len(self.key_heads), -1)
        return self.out(_gated_norm(output, gate, self.gain, self.eps)[:, None])


@fused
def _gated_norm(groups: Tensor, gate: Tensor, gain: Tensor, eps: float) -> Tensor:
    """The gate comes first, and each of the `groups` (tokens, groups, width) is normalised by itself."""
    gated = groups.float() * F.silu(gate.float()).view_as(groups)
    return gain * F.rms_norm(gated, gated.shape[2:], None, eps).flatten(1).to(groups.dtype)
