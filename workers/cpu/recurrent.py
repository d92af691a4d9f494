"""vLLM 0.26's recurrent layers on a CPU, a token at a time for all requests.

Its own need Triton, or its C++ kernels and bfloat16. States are (slots, heads, value width, key width).
"""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from models.errors import UserError
from workers.vllm_internals import get_forward_context, is_conv_state_dim_first


def install(model: nn.Module) -> None:
    layer: Any
    for layer in model.modules():
        match type(layer).__name__:
            case "QwenGatedDeltaNetAttention":
                vars(torch.ops.vllm)["cpu_gdn_attention_core"] = _delta_rule
            case "KimiGatedDeltaNetAttention":
                layer._forward = partial(_kda, layer)
            case "OlmoHybridGatedDeltaNetAttention":
                layer.forward, layer._forward_core = layer._full_forward, partial(_olmo_delta_rule, layer)
            case "MambaMixer" | "MambaMixer2" if layer.cache_config.mamba_cache_mode == "all":
                raise UserError("rollout.engine.mamba_cache_mode must be align for prefix caching on a CPU")
            case "MambaMixer":
                layer.forward = partial(_mamba, layer)
            case "MambaMixer2":
                layer.conv_ssm_forward = partial(_mamba2, layer)


def _delta_rule(qkv: Tensor, strength: Tensor, step: Tensor, outputs: Tensor, name: Any) -> None:
    layer = get_forward_context().no_compile_layers[getattr(name, "value", name)]
    _gated(layer, qkv, strength.float().sigmoid(), step, outputs)


def _olmo_delta_rule(layer: Any, mixed_qkv: Tensor, b: Tensor, a: Tensor, core_attn_out: Tensor) -> None:
    _gated(layer, mixed_qkv, b.float().sigmoid() * (2 if layer.allow_neg_eigval else 1), a, core_attn_out)


def _gated(layer: Any, qkv: Tensor, strength: Tensor, step: Tensor, outputs: Tensor) -> None:
    decay = (-layer.A_log.exp() * F.softplus(step.float() + layer.dt_bias)).exp()[:, :, None]
    heads = layer.num_k_heads // layer.tp_size, layer.head_k_dim
    _correct(layer, qkv, layer.conv1d.weight, heads, decay, strength, outputs)


def _kda(layer: Any, g1: Tensor, beta: Tensor, core_attn_out: Tensor, **projected: Tensor) -> None:
    qkv = torch.cat([projected[f"{each}_proj_states"] for each in "qkv"], 1)
    filters = torch.cat([getattr(layer, f"{each}_conv1d").weight for each in "qkv"])
    heads = layer.local_num_heads, layer.head_dim
    decay = (-layer.A_log.exp() * F.softplus(g1.float() + layer.dt_bias.view(heads))).exp()
    _correct(layer, qkv, filters, heads, decay[0], beta[0], core_attn_out[0])


def _correct(
    layer: Any,
    qkv: Tensor,
    filters: Tensor,
    heads: tuple[int, int],  # of the keys, and their width
    decay: Tensor,  # (tokens, value heads, 1 or key width)
    strength: Tensor,
    outputs: Tensor,
) -> None:
    """The delta rule: each token corrects what the state gives for its key."""
    if (metadata := _metadata(layer)) is None:
        return
    starts, slots = metadata.non_spec_query_start_loc, metadata.non_spec_state_indices_tensor
    fresh = slots[:0] if metadata.has_initial_state is None else slots[~metadata.has_initial_state]
    states, keys = layer.kv_cache[1], heads[0] * heads[1]
    for rows, own, convolved in _convolved(layer, qkv, filters, None, starts, slots, fresh):
        *pair, value = convolved.tensor_split((keys, 2 * keys), 1)
        pair = [_by_value_head(each, heads[1], states) for each in pair]
        query, key = (each * (each.square().sum(2, keepdim=True) + 1e-6).rsqrt() for each in pair)
        state = states[own].float() * decay[rows, :, None]
        error = value.view(*state.shape[:3], 1) - state @ key
        state += (error * strength[rows, :, None, None]) @ key.mT
        states[own] = state.to(states.dtype)
        outputs[rows] = ((state @ query)[..., 0] * heads[1] ** -0.5).to(outputs.dtype)


def _mamba_requests(metadata: Any) -> tuple[Tensor, Tensor, Tensor]:
    """The last three arguments of `_convolved`. The requests that decode come first."""
    starts, slots = torch.arange(metadata.num_decodes + 1), metadata.state_indices_tensor_d[:, 0]
    fresh = slots[:0]
    if metadata.num_prefills:
        starts = torch.cat([starts, metadata.num_decodes + metadata.query_start_loc_p[1:]])
        slots = torch.cat([slots, metadata.state_indices_tensor_p])
        fresh = metadata.state_indices_tensor_p[~metadata.has_initial_states_p]
    return starts, slots, fresh


def _mamba(layer: Any, hidden_states: Tensor, output: Tensor) -> None:
    """Its states are (slots, channels, state width)."""
    if (metadata := _metadata(layer)) is None:
        return
    inputs, gate = layer.in_proj(hidden_states)[0].chunk(2, 1)
    states, conv, scanned = layer.kv_cache[1], layer.conv1d, torch.zeros_like(inputs)
    for rows, own, value in _convolved(layer, inputs, conv.weight, conv.bias, *_mamba_requests(metadata)):
        step, key, query = (each.float() for each in layer._ssm_transform(value.to(inputs.dtype)))
        step = F.softplus(step.T + layer.dt_proj.bias)[:, :, None]
        state = states[own].float() * (layer.A * step).exp() + (value[:, :, None] * step) * key[:, None]
        states[own] = state.to(states.dtype)
        scanned[rows] = ((state @ query[:, :, None])[:, :, 0] + layer.D * value).to(scanned.dtype)
    output.copy_(layer.out_proj(scanned * F.silu(gate))[0])


def _mamba2(layer: Any, projected_states: Tensor, output: Tensor) -> None:
    if (metadata := _metadata(layer)) is None:
        return
    widths = [layer.tped_intermediate_size, layer.tped_conv_size, layer.tped_dt_size]
    _, inputs, step = projected_states.split(widths, 1)
    step = F.softplus(step.float() + layer.dt_bias)[:, :, None, None]
    decay, states, conv = (layer.A[:, None, None] * step).exp(), layer.kv_cache[1], layer.conv1d
    for rows, own, convolved in _convolved(layer, inputs, conv.weight, conv.bias, *_mamba_requests(metadata)):
        value, *pair = layer.split_hidden_states_B_C_fn(convolved)
        key, query = (_by_value_head(each, layer.ssm_state_size, states) for each in pair)
        value = value.view(len(rows), -1, layer.head_dim, 1)
        state = states[own].float() * decay[rows] + (value * step[rows]) @ key.mT
        states[own] = state.to(states.dtype)
        output[rows] = (state @ query + layer.D[:, None, None] * value).flatten(1).to(output.dtype)


def _metadata(layer: Any) -> Any:
    """`None` in a pass that only warms up."""
    by_layer = get_forward_context().attn_metadata
    return by_layer and by_layer[layer.prefix]


def _convolved(
    layer: Any,
    inputs: Tensor,
    filters: Tensor,
    bias: Tensor | None,
    starts: Tensor,
    slots: Tensor,
    fresh: Tensor,
) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """For the requests' first tokens, then their second, and so on: the rows, slots and convolved inputs.

    The `fresh` slots are cleared first.
    """
    recent, states = layer.kv_cache
    recent = recent if is_conv_state_dim_first() else recent.mT  # (slots, channels, kernel - 1)
    recent[fresh], states[fresh] = 0, 0
    lengths = starts.diff()
    for offset in range(int(lengths.max())):
        rows, own = starts[:-1][lengths > offset].long() + offset, slots[lengths > offset].long()
        window = torch.cat([recent[own], inputs[rows, :, None]], 2)
        recent[own] = window[:, :, 1:]
        summed = (window * filters[:, 0]).sum(2)
        yield rows, own, F.silu(summed if bias is None else summed + bias).float()


def _by_value_head(keys: Tensor, width: int, states: Tensor) -> Tensor:
    """(requests, value heads, key width, 1)"""
    heads = keys.unflatten(1, (-1, width))
    return heads.repeat_interleave(states.shape[1] // heads.shape[1], 1)[..., None]
