"""Sharding a transformers model in place, loading its shards, and gathering them for a while."""

import copy
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
from megatron.core import parallel_state
from megatron.core.transformer import TransformerConfig
from torch import nn

from models.automatic.conversion import open_for
from models.automatic.layers import divide
from models.automatic.meta_model import meta_model
from models.automatic.plan import Plan, plan_for
from models.errors import UserError
from models.files.weights import dtype_of, stored_tensor
from models.parallel.layers import replicated
from models.parallel.loading import load_pieces
from models.parallel.shards import all_pieces, constant, describe, pieces_of
from models.parallel.stage import parallel_config

# What an attention module may have noted of its heads.
_COUNTS = ("num_heads", "n_heads", "num_attention_heads", "num_key_value_heads", "all_head_size", "embed_dim")


def shard(model: Any, parallel: TransformerConfig) -> Plan:
    """Give a meta model this rank's parameters, described and not yet filled."""
    tp, device = parallel.tensor_model_parallel_size, "cpu" if parallel.use_cpu_initialization else "cuda"
    plan = plan_for(model, tp)
    before = dict(model.named_parameters(remove_duplicate=False))
    for name, cut in plan.cuts.items():
        model.set_submodule(name, divide(model.get_submodule(name), name, cut, parallel))
    for pair in plan.pairs:
        if pair.attention:
            _divide_heads(model.get_submodule(pair.attention), tp)

    # Tied parameters become one again: the first that was divided, else a whole one.
    after = dict(model.named_parameters(remove_duplicate=False))
    chosen = {before[name]: after[name] for name in reversed(before) if after[name] is not before[name]}
    summed = tuple(f"{module}." for pair in plan.pairs for module in pair.summed)
    for name, old in before.items():
        if old not in chosen:
            chosen[old] = _whole_like(old, name, parallel, partial=name.startswith(summed))
        module, _, attribute = name.rpartition(".")
        setattr(model.get_submodule(module), attribute, chosen[old].requires_grad_(old.requires_grad))
    for old, users in Counter(before.values()).items():
        if users > 1:
            vars(chosen[old])["is_tied"] = True  # see `accumulating`
    for name in model.state_dict().keys() & dict(model.named_buffers()).keys():
        if (buffer := model.get_buffer(name)).is_meta:  # it was made in a parameter's likeness
            module, _, attribute = name.rpartition(".")
            setattr(model.get_submodule(module), attribute, torch.zeros_like(buffer, device=device))
    model.to(device)
    return plan


def hold_constants(model: nn.Module, parallel: TransformerConfig) -> None:
    """After `shard`: make a `constant` of each stored tensor that no gradient reaches, buffers included."""
    buffers = dict(model.named_buffers())
    for name in filter(buffers.__contains__, model.state_dict()):
        module, _, attribute = name.rpartition(".")
        parameter = _whole_like(buffers[name], name, parallel, partial=False)
        setattr(model.get_submodule(module), attribute, parameter.requires_grad_(False))
    for name, parameter in model.named_parameters():
        if not parameter.requires_grad or ".indexer." in name:  # which only ranks the keys
            constant(parameter)


def _whole_like(tensor: torch.Tensor, name: str, parallel: TransformerConfig, partial: bool) -> nn.Parameter:
    device, dtype = (
        "cpu" if parallel.use_cpu_initialization else "cuda",
        dtype_of(name, parallel.params_dtype),
    )
    parameter = nn.Parameter(torch.empty_like(tensor, device=device, dtype=dtype), dtype.is_floating_point)
    describe(parameter, 0, [(name, replicated(len(tensor) if tensor.ndim else 1, partial))])
    return parameter


def _divide_heads(attention: Any, tp: int) -> None:
    holders = [attention]
    if hasattr(attention, "qkv_proj"):  # it finds Q, K and V by the config's count
        attention.config = copy.copy(attention.config)
        holders.append(attention.config)
    for holder in holders:
        for name in vars(holder).keys() & _COUNTS:
            setattr(holder, name, getattr(holder, name) // tp)


def load_sharded(kind: Any, config: Any, folder: Path, dtype: torch.dtype) -> tuple[Any, Plan]:
    """On Megatron's tensor-parallel group. Each rank reads only its own slices."""
    model = meta_model(kind, config, dtype)
    tensors = open_for(model, folder)
    plan = shard(model, parallel_config(config, dtype, sequence_parallel=False))
    load_pieces(all_pieces([model]), tensors, folder)
    stored = model.state_dict()
    for name, buffer in model.named_buffers():
        if name in stored and (name in tensors or buffer.is_floating_point()):
            buffer.copy_(stored_tensor(tensors, name, folder)[()])
    return model.eval(), plan


@contextmanager
def gathered(module: nn.Module) -> Iterator[None]:
    """Every rank must enter. The first rank's changes are kept."""
    group = parallel_state.get_tensor_model_parallel_group()

    def refuse(*_: Any) -> None:
        raise UserError("a model cannot run while its parameters are gathered; call it after the block")

    def scatter(parameter: nn.Parameter, local: torch.Tensor) -> None:
        whole, parameter.data = parameter.data, local
        torch.distributed.broadcast(whole, group=group, group_src=0)
        for piece in pieces_of(parameter):
            piece.in_parameter(local).copy_(whole[piece.index])

    with ExitStack() as stack:
        for parameter in module.parameters():
            local, pieces = parameter.data, pieces_of(parameter)
            whole = local.new_zeros(pieces[0].shape)
            for piece in (piece for piece in pieces if piece.span.owner):
                whole[piece.index] = piece.in_parameter(local)
            torch.distributed.all_reduce(whole, group=group)
            parameter.data = whole
            stack.callback(scatter, parameter, local)
        for each in module.modules():
            stack.enter_context(each.register_forward_pre_hook(refuse))
        yield
