"""Linear attention by the gated delta rule (Gated DeltaNet), as in Qwen3-Next and Qwen3.5."""

import torch.nn.functional as F
from megatron.core.transformer import TransformerConfig
from torch import Tensor
from transformers import PreTrainedConfig

from models.families.blueprint import Blueprint
from models.llama.recurrent import RecurrentLayer
from models.parallel.layers import ColumnLinear, RowLinear, new_parameter, stacked_parameter
from models.parallel.norms import RMSNorm
from models.parallel.packing import Pack
from models.parallel.spans import stacked


class ParallelLinearAttention(RecurrentLayer):
    def __init__(
        self, config: PreTrainedConfig, family: Blueprint, parallel: TransformerConfig, layer: str
    ) -> None:
        super().__init__(family)
        sizes, name, hidden, heads = self.sizes, f"{layer}.linear_attn", config.hidden_size, self.heads
        qkv = stacked(self.keys, self.keys, self.values)
        if sizes.by_key_head:
            width = 2 * (len(self.keys) + len(self.values)) // len(self.key_heads)
            spans = [("in_proj_qkvz", self.key_heads * width), ("in_proj_ba", heads * 2)]
        else:
            spans = [("in_proj_qkv", span) for span in qkv]
            spans += [("in_proj_b", heads), ("in_proj_a", heads), ("in_proj_z", self.values)]
        self.widths = [len(span) for _, span in spans]
        self.inputs = ColumnLinear(parallel, hidden, [(f"{name}.{x}", span) for x, span in spans], False)
        self.filters = stacked_parameter(
            parallel, [(f"{name}.conv1d.weight", x) for x in qkv], 1, sizes.kernel
        )
        self.log_decay = new_parameter(parallel, f"{name}.A_log", heads)
        self.step_bias = new_parameter(parallel, f"{name}.dt_bias", heads)
        is_divided = parallel.tensor_model_parallel_size > 1
        self.norm = RMSNorm(parallel, f"{name}.norm", sizes.value_dim, family.norm_eps, is_divided)
        self.out = RowLinear(parallel, f"{name}.out_proj", self.values, hidden, False)

    def forward(self, hidden: Tensor, pack: Pack, *_: object) -> Tensor:
        parts = self.inputs(hidden)[:, 0].split(self.widths, 1)
        *qkv, strength, step, gate = self._unfused(*parts) if self.sizes.by_key_head else parts
        decay = -self.log_decay.float().exp() * F.softplus(step.float() + self.step_bias)
        filters = self.filters.tensor_split((len(self.keys), 2 * len(self.keys)))
        output = self.norm(self.recur(pack, qkv, decay, strength.float().sigmoid(), filters))
        return self.out((output.flatten(1) * F.silu(gate))[:, None])

    def _unfused(self, qkvz: Tensor, ba: Tensor) -> tuple[Tensor, ...]:
        count, key = len(self.key_heads), self.sizes.key_dim
        values = len(self.values) // count
        *qkv, gate = qkvz.unflatten(1, (count, -1)).split([key, key, values, values], 2)
        return *qkv, *(each.flatten(1) for each in (*ba.unflatten(1, (count, -1)).chunk(2, 2), gate))
