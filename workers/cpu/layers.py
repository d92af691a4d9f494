"""vLLM 0.26's experts and linear attention on a CPU, in plain torch."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from workers.vllm_internals import MoERunner, get_forward_context, is_conv_state_dim_first, select_experts

_ACTIVATIONS = {"silu": F.silu, "gelu_tanh": partial(F.gelu, approximate="tanh")}


def install(model: nn.Module) -> None:
    for module in model.modules():
        if isinstance(module, MoERunner) and module.routed_experts.activation.value in _ACTIVATIONS:
            module.routed_experts.forward_monolithic = partial(_experts, module)
        if type(module).__name__ == "QwenGatedDeltaNetAttention":
            vars(torch.ops.vllm)["cpu_gdn_attention_core"] = _delta_rule


def _experts(runner: Any, x: Tensor, router_logits: Tensor, input_ids: Any = None) -> Tensor:
    """vLLM's own neither records the routes nor knows that other ranks may hold some of the experts."""
    layer = runner.routed_experts
    is_grouped = layer.use_grouped_topk or layer.scoring_func == "sigmoid"  # which it has only for groups
    weights, chosen = select_experts(
        *(x, router_logits, layer.top_k, is_grouped, layer.renormalize, layer.topk_group or 1),
        *(layer.num_expert_group or 1, layer.custom_routing_function, layer.scoring_func),
        *(layer.routed_scaling_factor, layer.e_score_correction_bias),
    )
    if runner.router.capture_fn:
        runner.router.capture_fn(chosen)
    own = (chosen if layer.expert_map is None else layer.expert_map[chosen]).flatten()  # -1 if elsewhere
    outputs = x.new_zeros(len(own), x.shape[1])
    _, *by_expert = own.argsort(stable=True).split((own + 1).bincount().tolist())
    for expert, places in enumerate(by_expert):
        if len(places):
            gate, up = F.linear(x[places // layer.top_k], layer.w13_weight[expert]).chunk(2, 1)
            outputs[places] = F.linear(
                _ACTIVATIONS[layer.activation.value](gate) * up, layer.w2_weight[expert]
            )
    return (outputs.unflatten(0, chosen.shape) * weights[:, :, None]).sum(1).to(x.dtype)


def _delta_rule(qkv: Tensor, strength: Tensor, step: Tensor, outputs: Tensor, name: Any) -> None:
    """Gated DeltaNet, a token at a time for all requests. vLLM's needs its C++ kernels, and bfloat16."""
    context = get_forward_context()
    if context.attn_metadata is None:
        return
    layer = context.no_compile_layers[getattr(name, "value", name)]
    metadata, (recent, states) = context.attn_metadata[layer.prefix], layer.kv_cache
    recent = recent if is_conv_state_dim_first() else recent.mT  # (slots, channels, kernel - 1)
    starts, slots = metadata.non_spec_query_start_loc.long(), metadata.non_spec_state_indices_tensor.long()
    if metadata.has_initial_state is not None:
        fresh = slots[~metadata.has_initial_state]
        recent[fresh], states[fresh] = 0, 0
    decay = (-layer.A_log.exp() * F.softplus(step.float() + layer.dt_bias)).exp()
    keys, lengths = layer.key_dim // layer.tp_size, starts.diff()
    for offset in range(int(lengths.max())):
        rows, own = starts[:-1][lengths > offset] + offset, slots[lengths > offset]
        window = torch.cat([recent[own], qkv[rows, :, None]], 2)
        recent[own] = window[:, :, 1:]
        query, key, value = (
            F.silu((window * layer.conv1d.weight[:, 0]).sum(2)).float().tensor_split((keys, 2 * keys), 1)
        )
        query, key = (_unit_heads(each, layer) for each in (query, key))
        state = states[own].float() * decay[rows, :, None, None]  # (requests, heads, value_dim, key_dim)
        error = value.view(*state.shape[:3], 1) - state @ key
        state += (error * strength[rows, :, None, None].float().sigmoid()) @ key.mT
        states[own] = state.to(states.dtype)
        outputs[rows] = ((state @ query)[..., 0] * layer.head_k_dim**-0.5).to(outputs.dtype)


def _unit_heads(flat: Tensor, layer: Any) -> Tensor:
    """(requests, value heads, key_dim, 1)"""
    heads = flat.unflatten(1, (-1, layer.head_k_dim)).repeat_interleave(
        layer.num_v_heads // layer.num_k_heads, 1
    )
    return (heads * (heads.square().sum(2, keepdim=True) + 1e-6).rsqrt())[..., None]
