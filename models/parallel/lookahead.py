"""Attention to the later tokens of an image, which makes causal attention bidirectional within it.

Read backwards, that is causal attention again, so every kernel has it. The two results are joined by their
log-sum-exps. Given the joined ones, each call's backward pass yields its share of the gradients.
"""

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from models.kernels.varlen import Inputs, Kernel, Lengths
from models.parallel.segments import Segments


class Lookahead(NamedTuple):
    """A window limits only how far a token looks back, so it plays no part here."""

    queries: Tensor  # the rows of each block but its last, in reverse. Each one's own key is in the next row
    lengths: Lengths

    def join(self, kernel: Kernel, inputs: Inputs, output: Tensor, lse: Tensor) -> None:
        """Change the causal results in place."""
        ahead, ahead_lse = replace(kernel, window=None).forward(*self._arguments(inputs))
        behind, behind_lse = output.index_select(0, self.queries), lse.index_select(1, self.queries)
        share = (ahead_lse - behind_lse).sigmoid().T[..., None]
        output.index_copy_(0, self.queries, behind.float().lerp(ahead.float(), share).to(output.dtype))
        lse.index_copy_(1, self.queries, ahead_lse.logaddexp(behind_lse))

    def add_gradients(
        self, kernel: Kernel, inputs: Inputs, output: Tensor, lse: Tensor, grad: Tensor, sums: Inputs
    ) -> None:
        rows = self.queries
        results = output.index_select(0, rows), lse.index_select(1, rows), grad.index_select(0, rows)
        grads = replace(kernel, window=None).backward(*self._arguments(inputs), *results)
        for total, own, places in zip(sums, grads, (rows, rows + 1, rows + 1), strict=True):
            total.index_add_(0, places, own)

    def _arguments(self, inputs: Inputs) -> tuple[Inputs, Lengths, Lengths]:
        (query, key, value), keys = inputs, self.queries + 1
        own = query.index_select(0, self.queries), key.index_select(0, keys), value.index_select(0, keys)
        return own, self.lengths, self.lengths


def lookahead(segments: Segments, device: torch.device) -> Lookahead | None:
    blocks = [block for block in segments.blocks if len(block) > 1]
    if not blocks:
        return None
    queries = torch.tensor([row for block in blocks for row in reversed(block[:-1])])
    lengths = Lengths.of([len(block) - 1 for block in blocks], device)
    return Lookahead(queries.to(device, non_blocking=True), lengths)
