"""Gemma 4's mixture of experts, which works beside a dense feed-forward block."""

from megatron.core.transformer import TransformerConfig
from torch import Tensor

from models.families.blueprint import Blueprint
from models.llama.experts import ParallelExperts
from models.llama.mlp import ParallelLlamaMLP
from models.parallel.layers import new_parameter, replicated
from models.parallel.norms import RMSNorm, rms_norm
from models.parallel.packing import Pack


class ExpertsBesideMLP(ParallelExperts):
    """It takes the residual stream itself: the two blocks and the router each have norms of their own."""

    def __init__(self, family: Blueprint, parallel: TransformerConfig, layer: int, hidden: int) -> None:
        super().__init__(family, parallel, layer, hidden)
        assert family.experts
        names, self.eps = family.names, family.norm_eps
        name = f"{names.layers}.{layer}"
        modules = [f"{name}.{module}" for module in (*names.mlp_in, names.mlp_out)]
        self.mlp = ParallelLlamaMLP(family, parallel, modules, hidden, family.experts.shared_width)
        self.mlp_norm, self.mlp_out_norm, self.experts_norm, self.experts_out_norm = (
            RMSNorm(parallel, f"{name}.{norm}", hidden, self.eps) for norm in family.experts.beside_mlp
        )
        span = replicated(hidden, parallel.sequence_parallel)
        self.router_gain = new_parameter(parallel, f"{name}.{family.experts.router_gain}", span)

    def forward(self, hidden: Tensor, pack: Pack) -> Tensor:  # type: ignore[override]
        for_router = rms_norm(hidden, self.router_gain, self.eps) * hidden.shape[2] ** -0.5
        routed = super().forward(self.experts_norm(hidden), pack, for_router)
        return self.mlp_out_norm(self.mlp(self.mlp_norm(hidden))) + self.experts_out_norm(routed)
