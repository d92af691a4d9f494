"""What the recurrent layers share: a short convolution over tokens, then a recurrence over a pack's trees.

A response starts from the state that its prompt left, and a branch of a tree from its parent's.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from megatron.core import parallel_state
from torch import Tensor, nn

from models.families.blueprint import Blueprint
from models.kernels.choice import recurrence_kernel
from models.kernels.recurrence import Rule, Steps
from models.parallel.attention import to_all_heads, to_all_tokens
from models.parallel.compiled import fused
from models.parallel.layers import own_part
from models.parallel.levels import plan_levels
from models.parallel.packing import Pack
from models.parallel.spans import split


class _Weights(NamedTuple):
    """Each is (rows, key heads, each one's channels)."""

    filters: Tensor  # a row for each tap of the convolution
    bias: Tensor | None  # of the convolution
    skip: Tensor | None  # how much of its value each head adds to its output


class RecurrentLayer(nn.Module):
    """Ranks divide the key heads, and each of those brings its value heads along."""

    def __init__(self, family: Blueprint) -> None:
        super().__init__()
        assert family.recurrence
        sizes = self.sizes = family.recurrence
        # This rank's spans: of the heads, and of their channels.
        self.key_heads = own_part(sizes.key_heads)
        self.heads = self.key_heads * (sizes.value_heads // sizes.key_heads)
        self.keys, self.values = self.key_heads * sizes.key_dim, self.heads * sizes.value_dim

    def recur(
        self,
        pack: Pack,
        qkv: Sequence[Tensor],  # each (tokens / cp, channels)
        decay: Tensor,  # this and the next as in `Steps`
        strength: Tensor,
        filters: Sequence[Tensor],  # for each of `qkv`, (channels, 1, kernel)
        biases: Sequence[Tensor] = (),  # likewise, (channels,)
        skip: Tensor | None = None,  # (value heads,)
    ) -> Tensor:
        """(tokens / cp, value heads, value width)"""
        tokens = [self._by_key_head(*qkv), self._by_key_head(decay), self._by_key_head(strength)]
        weights = _Weights(
            self._by_key_head(*(each[:, 0].T for each in filters)),
            self._by_key_head(*(each[None] for each in biases)) if biases else None,
            None if skip is None else self._by_key_head(skip[None]),
        )
        group = parallel_state.get_context_parallel_group()
        if group.size() == 1:
            output = self._mix(pack, weights, *tokens)
        else:
            shares = [len(each) for each in split(len(self.key_heads), group.size())]
            own = (each if each is None else each.split(shares, 1)[group.rank()] for each in weights)
            tokens = [to_all_tokens(each.split(shares, 1)) for each in tokens]
            output = to_all_heads(self._mix(pack, _Weights._make(own), *tokens), shares)
        return output.view(len(output), -1, self.sizes.value_dim)

    def kernel_for(self, inputs: Tensor) -> Rule:
        return recurrence_kernel(self.sizes.rule, inputs.is_cuda, inputs.dtype)

    def _by_key_head(self, *parts: Tensor) -> Tensor:
        """(rows, key heads, each one's share of all the parts)"""
        first, *more = (part.reshape(len(part), len(self.key_heads), -1) for part in parts)
        return torch.cat([first, *more], 2) if more else first

    def _mix(self, pack: Pack, weights: _Weights, inputs: Tensor, decay: Tensor, strength: Tensor) -> Tensor:
        """(tokens, key heads, the outputs of each one's value heads)"""
        sizes, rule = self.sizes, self.kernel_for(inputs)
        plan = pack.segments.planned(plan_levels, sizes.kernel, inputs.device)
        convolved = _convolve(inputs, plan.recent, weights.filters[None].contiguous(), weights.bias)
        query, key, value = convolved.tensor_split((sizes.key_dim, 2 * sizes.key_dim), 2)
        value = value.reshape(len(value), -1, sizes.value_dim)
        decay, strength = (each.index_select(0, plan.recent[:, -1]) for each in (decay, strength))
        decay = decay if sizes.rule == "kda" else decay.flatten(1)
        steps = Steps(query, key, value, decay, strength.flatten(1))
        rows = [sum(level.lengths.each) for level in plan.levels]
        outputs: list[Tensor] = []
        states: Tensor | None = None
        for level, *own in zip(plan.levels, *(each.split(rows) for each in steps), strict=True):
            firsts = None if states is None else states.index_select(0, level.parents)
            output, states = rule(Steps(*own), level.lengths, firsts)
            outputs.append(output)
        output = torch.cat(outputs)
        if weights.skip is not None:
            output = output.addcmul(value, weights.skip.reshape(-1, 1))
        return output.index_select(0, plan.places).view(*inputs.shape[:2], -1)


@fused
def _convolve(inputs: Tensor, recent: Tensor, filters: Tensor, bias: Tensor | None) -> Tensor:
    """The activated convolution over the rows `recent` (tokens, kernel) of `inputs` (tokens, heads, width).

    `filters` is (1, kernel, heads, width), since the first size of a fused function's input is not fixed.
    """
    taps = inputs.float()[recent] * (recent >= 0)[:, :, None, None]
    summed = (taps * filters).sum(1)
    return F.silu(summed if bias is None else summed + bias).to(inputs.dtype)
