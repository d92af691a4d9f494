"""vLLM 0.26's experts on a CPU, in plain torch."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from workers.cpu import latent, recurrent
from workers.vllm_internals import (
    FusedMoEConfig,
    MoERunner,
    select_experts,
    triton,
)

# By vLLM's name. Each takes the first projection's outputs, as one part for each of its arguments.
_ACTIVATIONS: dict[str, Callable[..., Tensor]] = {
    "silu": lambda gate, up: F.silu(gate) * up,
    "gelu_tanh": lambda gate, up: F.gelu(gate, approximate="tanh") * up,
    "relu2_no_mul": lambda up: F.relu(up).square(),
}
_FINISH_CONFIG = FusedMoEConfig.__post_init__


def prepare(model_type: str) -> None:
    """Before the model is built."""
    FusedMoEConfig.__post_init__ = _finish_config
    if model_type == "kimi_linear":
        latent.install()
    if model_type == "olmo_hybrid":
        vars(triton)["set_allocator"] = lambda _: None  # which vLLM's stand-in for Triton lacks


def _finish_config(config: FusedMoEConfig) -> None:
    with suppress(NotImplementedError):  # its last step refuses experts without a gate on a CPU
        _FINISH_CONFIG(config)


def install(model: nn.Module) -> None:
    for module in model.modules():
        if isinstance(module, MoERunner) and module.routed_experts.activation.value in _ACTIVATIONS:
            module.routed_experts.forward_monolithic = partial(_experts, module)
    recurrent.install(model)


def _experts(runner: Any, x: Tensor, router_logits: Tensor, input_ids: Any = None) -> Tensor:
    """vLLM's own neither records the routes nor knows that other ranks may hold some of the experts."""
    layer = runner.routed_experts
    # It has sigmoids and a bias only for groups.
    is_grouped = layer.use_grouped_topk or layer.scoring_func == "sigmoid"
    is_grouped |= layer.e_score_correction_bias is not None and not layer.custom_routing_function
    weights, chosen = select_experts(
        *(x, router_logits, layer.top_k, is_grouped, layer.renormalize, layer.topk_group or 1),
        *(layer.num_expert_group or 1, layer.custom_routing_function, layer.scoring_func),
        *(layer.routed_scaling_factor, layer.e_score_correction_bias),
    )
    if runner.router.capture_fn:
        runner.router.capture_fn(chosen)
    own = (chosen if layer.expert_map is None else layer.expert_map[chosen]).flatten()  # -1 if elsewhere
    outputs = x.new_zeros(len(own), x.shape[1])
    if layer.apply_router_weight_on_input:  # Llama 4, which chooses one expert
        x, weights = (x * weights).to(x.dtype), weights.new_ones(weights.shape)
    _, *by_expert = own.argsort(stable=True).split((own + 1).bincount().tolist())
    for expert, places in enumerate(by_expert):
        if len(places):
            inner = F.linear(x[places // layer.top_k], layer.w13_weight[expert])
            activated = _ACTIVATIONS[layer.activation.value](*inner.split(layer.w2_weight.shape[2], 1))
            outputs[places] = F.linear(activated, layer.w2_weight[expert])
    return (outputs.unflatten(0, chosen.shape) * weights[:, :, None]).sum(1).to(x.dtype)
