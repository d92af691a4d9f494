"""Attention as plain matmuls, for what FlashAttention does not cover on a GPU: float32, and wide heads.

SDPA would keep every score of grouped heads there. Here those of one block of queries exist at a time.
"""

from collections.abc import Iterator
from itertools import accumulate

import torch
from torch import Tensor

from models.kernels.varlen import Inputs, Kernel, Lengths

BLOCK = 128  # queries


class Blockwise(Kernel):
    """In the equations, h counts the key-value heads and g the query heads of one."""

    name = "plain matmuls"

    def forward(self, inputs: Inputs, queries: Lengths, keys: Lengths) -> tuple[Tensor, Tensor]:
        query, key, value = (each.float() for each in inputs)
        query = query.unflatten(1, (key.shape[1], -1))
        outputs, lses = [], []
        for rows, seen in self._blocks(queries, keys):
            scores = self._scores(query[rows], key[seen])
            lses.append(scores.logsumexp(3))
            outputs.append(torch.einsum("hgqk,khd->qhgd", scores.softmax(3), value[seen]))
        return torch.cat(outputs).flatten(1, 2).to(inputs[0].dtype), torch.cat(lses, 2).flatten(0, 1)

    def backward(
        self, inputs: Inputs, queries: Lengths, keys: Lengths, output: Tensor, lse: Tensor, grad: Tensor
    ) -> Inputs:
        query, key, value = (each.float() for each in inputs)
        query, grad, output = (
            each.float().unflatten(1, (key.shape[1], -1)) for each in (query, grad, output)
        )
        query_grad, key_grad, value_grad = map(torch.zeros_like, (query, key, value))
        lse = lse.view(*query.shape[1:3], -1, 1)
        mean_grad = (grad * output).sum(3).permute(1, 2, 0)[..., None]
        for rows, seen in self._blocks(queries, keys):
            weights = self._scores(query[rows], key[seen]).sub_(lse[:, :, rows]).exp_()
            value_grad[seen] += torch.einsum("hgqk,qhgd->khd", weights, grad[rows])
            weights_grad = torch.einsum("qhgd,khd->hgqk", grad[rows], value[seen])
            products_grad = weights_grad.sub_(mean_grad[:, :, rows]).mul_(weights).mul_(self.scale)
            query_grad[rows] = torch.einsum("hgqk,khd->qhgd", products_grad, key[seen])
            key_grad[seen] += torch.einsum("hgqk,qhgd->khd", products_grad, query[rows])
        dtype = inputs[0].dtype
        return query_grad.flatten(1, 2).to(dtype), key_grad.to(dtype), value_grad.to(dtype)

    def _blocks(self, queries: Lengths, keys: Lengths) -> Iterator[tuple[slice, slice]]:
        """The rows of some queries of one sequence, and those of the keys that any of them sees."""
        ends = accumulate(queries.each), accumulate(keys.each)
        for count, key_count, end, key_end in zip(queries.each, keys.each, *ends, strict=True):
            shift = key_end - end  # from a query's row to its own key's
            for start in range(end - count, end, BLOCK):
                stop = min(start + BLOCK, end)
                first = max(key_end - key_count, start + shift + 1 - (self.window or key_count))
                yield slice(start, stop), slice(first, stop + shift)

    def _scores(self, query: Tensor, key: Tensor) -> Tensor:
        places = torch.arange(len(key), device=key.device)
        distance = places[-len(query) :, None] - places
        unseen = (distance < 0) | (distance >= (self.window or len(key)))
        return torch.einsum("qhgd,khd->hgqk", query * self.scale, key).masked_fill_(unseen, -torch.inf)
