"""Remembering what operators return on the meta device.

Most of torch's meta kernels are slow Python, and every layer and micro-batch asks them the same again.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

type Replay = Callable[[tuple], Any]  # from an operator's arguments to its result
_PLAIN = (int, float, str, torch.dtype, torch.device, torch.layout, torch.memory_format)
_replays: dict[tuple, Replay | None] = {}


def call(op: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
    """`op(*args, **kwargs)`. Its kernel runs, and checks the arguments, once for each of their forms."""
    if op.is_view or op.namespace not in ("aten", "prims") or "out" in kwargs:
        return op(*args, **kwargs)
    try:
        key = op, _form(args), _form(tuple(kwargs.items()))
    except _HasValues:
        return op(*args, **kwargs)
    if replay := _replays.get(key):
        return replay(args)
    result = op(*args, **kwargs)
    if key not in _replays:
        _replays[key] = _replay_of(op, args, result)
    return result


def tensors_in(*values: Any) -> list[Tensor]:
    """Also those within lists, tuples and dictionaries. torch's `tree_leaves` is several times slower."""
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, list | tuple):
            found += tensors_in(*value)
        elif isinstance(value, dict):
            found += tensors_in(*value.values())
    return found


class Remembering(TorchDispatchMode):
    def __torch_dispatch__(self, op: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        return call(op, args, kwargs or {})


class _HasValues(Exception):
    """An argument is more than its form."""


def _form(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return tuple(map(_form, value))
    if isinstance(value, Tensor) and value.is_meta:
        return value.shape, value.stride(), value.dtype
    if value is None or isinstance(value, _PLAIN):
        return type(value), value
    raise _HasValues


def _replay_of(op: Any, args: tuple, result: Any) -> Replay | None:
    """For an operator that works in place on its first argument, or makes one new tensor."""
    if not isinstance(result, Tensor) or not result.is_meta or torch.Tag.inplace_view in op.tags:
        return None
    if op._schema.is_mutable:
        return (lambda args: args[0]) if result is args[0] else None
    new = partial(torch.empty_strided, result.shape, result.stride(), dtype=result.dtype, device="meta")
    storage = result.untyped_storage()
    is_shared = any(isinstance(each, Tensor) and each.untyped_storage() is storage for each in args)
    is_plain = not result._is_zerotensor() and storage.nbytes() == new().untyped_storage().nbytes()
    return (lambda _: new()) if is_plain and not is_shared else None
