"""A mixture of experts in place of the feed-forward block. No token is dropped."""

import torch.nn.functional as F
from megatron.core import tensor_parallel
from megatron.core.transformer import TransformerConfig
from torch import Tensor, nn

from models.families.blueprint import Blueprint
from models.llama.mlp import ParallelLlamaMLP, activate_and_weigh
from models.llama.router import Router
from models.parallel.dispatch import dispatch, own_experts
from models.parallel.grouped import GroupedLinear
from models.parallel.layers import new_parameter, replicated
from models.parallel.packing import Pack


class ParallelExperts(nn.Module):
    """Expert parallelism divides the experts, each of which is whole. Tensor parallelism divides tokens."""

    def __init__(self, family: Blueprint, parallel: TransformerConfig, layer: int, hidden: int) -> None:
        super().__init__()
        assert family.experts
        experts, name = family.experts, family.experts.within(f"{family.names.layers}.{layer}")
        self.count, self.activation = experts.count, family.activation
        # Without sequence parallelism every rank has all tokens, and would send each to its experts again.
        self.scatters = parallel.tensor_model_parallel_size > 1 and not parallel.sequence_parallel
        self.router = Router(experts, parallel, name, layer, hidden)
        own = own_experts(experts.count)
        modules = [f"{name}.experts.{expert}" for expert in range(own.start, own.stop)]
        width, self.gated = experts.latent_width or hidden, len(experts.projections) == 3
        self.up = GroupedLinear(parallel, modules, experts.projections[:-1], width, experts.width)
        self.down = GroupedLinear(parallel, modules, experts.projections[-1:], experts.width, width)
        self.to_latent: nn.Module = nn.Identity()
        self.from_latent: nn.Module = nn.Identity()
        if experts.latent_width:
            first, second = (f"{name}.{projection}" for projection in experts.latent_projections)
            self.to_latent = _WholeLinear(parallel, first, hidden, width)
            self.from_latent = _WholeLinear(parallel, second, width, hidden)
        self.shared: nn.Module | None = None
        self.shared_gate: nn.Parameter | None = None
        if experts.shared:
            modules = [f"{name}.{experts.shared}.{projection}" for projection in experts.shared_projections]
            self.shared = ParallelLlamaMLP(family, parallel, modules, hidden, experts.shared_width)
        if experts.shared_gate:
            span = replicated(1, parallel.sequence_parallel)
            self.shared_gate = new_parameter(parallel, f"{name}.{experts.shared_gate}.weight", span, hidden)

    def forward(self, hidden: Tensor, pack: Pack, for_router: Tensor | None = None) -> Tensor:
        """The router reads `hidden` too, unless it gets an input of its own."""
        tokens = self._own_tokens(hidden)
        chosen, weights = self.router(tokens if for_router is None else self._own_tokens(for_router), pack)
        routed = dispatch(self.to_latent(tokens), chosen, weights, self.count, self._compute)
        shared = None if self.shared is None else self.shared(hidden)  # while the tokens travel
        output = self.from_latent(routed())[:, None]
        if self.scatters:
            output = tensor_parallel.gather_from_sequence_parallel_region(output, False)
        if shared is None:
            return output
        if self.shared_gate is None:
            return output + shared
        return output + shared * F.linear(hidden, self.shared_gate).sigmoid()

    def _own_tokens(self, hidden: Tensor) -> Tensor:
        own = tensor_parallel.scatter_to_sequence_parallel_region(hidden) if self.scatters else hidden
        return own[:, 0]

    def _compute(self, rows: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
        """The weights come before the last projection, so that the backward pass does not need its output."""
        return self.down(activate_and_weigh(self.up(rows, ends), weights, self.activation, self.gated), ends)


class _WholeLinear(nn.Module):
    """Every tensor-parallel rank has all of it, and applies it to its own tokens."""

    def __init__(self, parallel: TransformerConfig, name: str, inputs: int, outputs: int) -> None:
        super().__init__()
        span = replicated(outputs, partial=parallel.tensor_model_parallel_size > 1)
        self.weight = new_parameter(parallel, f"{name}.weight", span, inputs)

    def forward(self, tokens: Tensor) -> Tensor:
        return F.linear(tokens, self.weight)
