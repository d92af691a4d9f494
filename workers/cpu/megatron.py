"""megatron-core 0.21 on a CPU.

Its modules get a stand-in for their `torch` global that answers for CUDA, so that the rest of the
process, vLLM included, still sees a torch without a GPU.
"""

import sys
from collections.abc import Callable
from contextlib import nullcontext
from importlib import import_module
from typing import Any

import torch

_USED = ("optimizer", "distributed", "pipeline_parallel", "dist_checkpointing.strategies.torch")


class _Overlay:
    def __init__(self, module: Any, **replaced: Any) -> None:
        vars(self).update(replaced, _module=module)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)


class _Stream:
    def wait_stream(self, other: "_Stream") -> None:
        """Work on a CPU is done when its call returns."""


def _on_cpu(factory: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    def create(*args: Any, device: Any = None, **kwargs: Any) -> torch.Tensor:
        own = torch.device("cpu") if str(device).startswith("cuda") else device
        return factory(*args, device=own, **kwargs)

    return create


def _type_name(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    """The optimizer tells precisions apart by names such as `torch.cuda.FloatTensor`."""
    result = torch._C.TensorBase.type(tensor, *args, **kwargs)
    if isinstance(result, str) and sys._getframe(1).f_globals["__name__"].startswith("megatron."):
        return result.replace("torch.", "torch.cuda.")
    return result


def _unless_alone(collective: Callable[..., Any]) -> Callable[..., Any]:
    """In a group of one, input and output are the same memory, and Gloo would still copy it twice."""

    def run(output: torch.Tensor, given: torch.Tensor, group: Any, **options: Any) -> Any:
        if group.size() == 1 and output.data_ptr() == given.data_ptr():
            return None
        return collective(output, given, group=group, **options)

    return run


def install() -> None:
    """Does nothing where there is a GPU."""
    if torch.cuda.is_available():
        return
    for name in _USED:
        import_module(f"megatron.core.{name}")
    cuda = _Overlay(
        torch.cuda,
        current_device=lambda: torch.device("cpu"),
        synchronize=lambda: None,
        is_current_stream_capturing=lambda: False,
        current_stream=_Stream,
        stream=nullcontext,
    )
    stand_in = _Overlay(torch, cuda=cuda, zeros=_on_cpu(torch.zeros), tensor=_on_cpu(torch.tensor))
    for name, module in list(sys.modules.items()):
        if name.startswith("megatron.core") and vars(module).get("torch") is torch:
            vars(module)["torch"] = stand_in
    buffers = vars(import_module("megatron.core.distributed.param_and_grad_buffer"))
    buffers["dist_all_gather_func"] = _unless_alone(torch.distributed.all_gather_into_tensor)
    buffers["dist_reduce_scatter_func"] = _unless_alone(torch.distributed.reduce_scatter_tensor)
    torch.Tensor.type = _type_name  # type: ignore[assignment, method-assign]
    # Both libraries mark functions for torch.compile, which on a CPU takes minutes and a C++ compiler.
    torch.compiler.set_stance("force_eager")
