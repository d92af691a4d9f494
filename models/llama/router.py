"""Choosing each token's experts, and counting the choices."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from megatron.core import parallel_state
from megatron.core.transformer import TransformerConfig
from torch import Tensor, nn

from models.families.blueprint import Experts
from models.parallel.layers import new_parameter, replicated
from models.parallel.packing import Pack


class Router(nn.Module):
    """It computes in float32, and each tensor-parallel rank routes a part of the tokens."""

    def __init__(
        self, experts: Experts, parallel: TransformerConfig, block: str, layer: int, hidden: int
    ) -> None:
        super().__init__()
        self.experts, self.layer = experts, layer
        span = replicated(experts.count, partial=parallel.tensor_model_parallel_size > 1)
        self.weight = new_parameter(parallel, f"{block}.{experts.router}.weight", span, hidden)
        self.scales = new_parameter(parallel, f"{block}.{experts.scales}", span) if experts.scales else None
        if experts.groups:
            self.bias = new_parameter(
                parallel, f"{block}.{experts.router_bias}", replicated(experts.count, False)
            )
        # Counts of response tokens: for each expert, then those with replayed routes, then those for which
        # this router would have chosen others. Recomputation doubles them, so only ratios have a meaning.
        self.tally: Tensor | None = None
        # It is given the layer, the tokens' scores, their experts, and their part of `Pack.counts`.
        self.observer: Callable[[int, Tensor, Tensor, Tensor], None] | None = None

    def forward(self, tokens: Tensor, pack: Pack) -> tuple[Tensor, Tensor]:
        """From (tokens, hidden) to each token's experts and their weights, both (tokens, chosen)."""
        experts, logits = self.experts, F.linear(tokens.float(), self.weight.float())
        if experts.groups:
            # The bias is a parameter, so that checkpoints and the sync carry it. Its gradient is zero.
            scores = logits.sigmoid() + 0 * self.bias
            own = self._best_of_groups(scores.detach() + self.bias.detach())
        else:
            scores = logits.softmax(1)
            own = scores.detach().topk(experts.chosen).indices
        chosen = own if pack.routes is None else _own_tokens(pack.routes)[:, self.layer].long()
        if self.tally is not None:
            self._count(self.tally, own, chosen, pack)
        if self.observer and not pack.is_filler:
            self.observer(self.layer, scores, chosen, _own_tokens(pack.counts))
        weights = scores.gather(1, chosen)
        if experts.normalised:
            weights = weights / (weights.sum(1, keepdim=True) + 1e-20)
        if self.scales is not None:
            weights = weights * self.scales.float().expand_as(scores).gather(1, chosen)
        return chosen, weights * experts.multiplier

    def _best_of_groups(self, scores: Tensor) -> Tensor:
        """A group is as good as its two best experts."""
        experts = self.experts
        if experts.chosen_groups < experts.groups:
            by_group = scores.unflatten(1, (experts.groups, -1))
            ranked = by_group.topk(2).values.sum(2).argsort(1, descending=True)
            worst = ranked[:, experts.chosen_groups :, None].expand(-1, -1, by_group.shape[2])
            scores = by_group.scatter(1, worst, -torch.inf).flatten(1)
        return scores.topk(experts.chosen).indices

    def _count(self, tally: Tensor, own: Tensor, chosen: Tensor, pack: Pack) -> None:
        """A token counts for each response token that it predicts, however prompts are shared."""
        if pack.is_filler:
            return
        rows = pack.rows[: len(pack.targets)]
        counts = _own_tokens(torch.zeros_like(pack.ids).index_add_(0, rows, torch.ones_like(rows)))
        tally.index_add_(0, chosen.flatten(), counts[:, None].expand_as(chosen).flatten())
        if pack.routes is not None:
            tally[-2] += counts.sum()
            tally[-1] += (counts * (own.sort().values != chosen.sort().values).any(1)).sum()


def _own_tokens(column: Tensor) -> Tensor:
    group = parallel_state.get_tensor_model_parallel_group()
    return column.chunk(group.size())[group.rank()]
