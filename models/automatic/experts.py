"""A layer's fused experts, divided among the tensor-parallel ranks.

Each rank holds some experts whole, and has all tokens. It runs the model's own code for those tokens that
chose its experts, and one all-reduce adds the results.
"""

from collections.abc import Callable
from functools import partial

import torch.nn.functional as F
from megatron.core import tensor_parallel
from megatron.core.transformer import TransformerConfig
from torch import Tensor, nn

from models.automatic.cuts import takes_routes
from models.parallel.layers import new_parameter, own_part
from models.parallel.spans import Span


def divide_experts(experts: nn.Module, name: str, parallel: TransformerConfig) -> nn.Module:
    own = own_part(len(next(experts.parameters())))
    for attribute, whole in list(experts.named_parameters()):
        setattr(experts, attribute, new_parameter(parallel, f"{name}.{attribute}", own, *whole.shape[1:]))
    if len(own) < own.whole:
        vars(experts)["num_experts"] = len(own)
        experts.forward = partial(_routed if takes_routes(experts) else _repeated, experts.forward, own)
    return experts


def _routed(
    compute: Callable[..., Tensor],
    own: Span,
    hidden_states: Tensor,  # (tokens, hidden)
    top_k_index: Tensor,  # (tokens, chosen)
    top_k_weights: Tensor,
) -> Tensor:
    hidden = tensor_parallel.copy_to_tensor_model_parallel_region(hidden_states)
    weights = tensor_parallel.copy_to_tensor_model_parallel_region(top_k_weights.flatten())
    experts = top_k_index.flatten() - own.start
    places = ((experts >= 0) & (experts < len(own))).nonzero()[:, 0]
    # With one more row, whose weight is zero, a rank that no token has chosen still has a backward pass.
    places, experts, weights = (F.pad(each, (0, 1)) for each in (places, experts[places], weights[places]))
    rows = compute(hidden[places // top_k_index.shape[1]], experts[:, None], weights[:, None])
    by_choice = rows.new_zeros(top_k_index.numel(), rows.shape[1]).index_add_(0, places, rows)
    total = by_choice.unflatten(0, top_k_index.shape).sum(1)
    return tensor_parallel.reduce_from_tensor_model_parallel_region(total).clone()


def _repeated(compute: Callable[[Tensor], Tensor], own: Span, hidden_states: Tensor) -> Tensor:
    """Llama 4 gives every expert a weighted copy of all tokens: (experts x tokens, hidden)."""
    rows = own * (len(hidden_states) // own.whole)
    hidden = tensor_parallel.copy_to_tensor_model_parallel_region(hidden_states)
    padded = F.pad(compute(hidden[rows.start : rows.stop]), (0, 0, rows.start, rows.whole - rows.stop))
    return tensor_parallel.reduce_from_tensor_model_parallel_region(padded).clone()
