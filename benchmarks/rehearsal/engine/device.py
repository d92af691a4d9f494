"""A GPU on torch's meta device. It computes nothing, but knows which memory holds values."""

import sys
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from benchmarks.rehearsal import shapes
from benchmarks.rehearsal.shapes import tensors_in

META, CUDA = torch.device("meta"), torch.device("cuda", 0)
_UNINITIALISED = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided", "uniform_"}
_ZEROS = {"zeros", "zeros_like", "new_zeros", "zero_"}
_OVERWRITING = {"copy_", "fill_", "zero_", "random_", "exponential_"}
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_REHEARSED = ("vllm.", "workers.", "models.")
_SEEMING = {"device": CUDA, "is_cuda": True, "is_meta": False}
_READABLE = 2**22  # elements; a larger copy to the host stays untouched, and so takes no memory


@dataclass
class Memory:
    """One storage."""

    size: int
    missing: int  # bytes that hold no value, or only a dummy one
    pool: str | None = None  # vLLM's tag, by which it goes to sleep
    origin: str = ""
    is_zero: bool = False
    is_constant: bool = False  # it had its values when its pool was closed
    is_captured: bool = False  # a CUDA graph has its address
    value: Tensor | None = None  # of a single number, on the host; vLLM branches on its scales


class Device(TorchDispatchMode):
    """Also stands in for vLLM's allocator with sleep."""

    def __init__(self) -> None:
        super().__init__()
        self.findings: Counter[str] = Counter()
        self.kernels: set[str] = set()  # all that ran but torch's own
        self.python_kernels: dict[str, Callable] = {}
        self.allocated = self.peak = 0
        self._memory: weakref.WeakKeyDictionary[torch.UntypedStorage, Memory] = weakref.WeakKeyDictionary()
        self._abstract: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()  # vLLM's own use of meta
        self._asleep: set[str] = set()
        self._pool: str | None = None
        self._wants_abstract = self.is_capturing = False

    def flag(self, finding: str) -> None:
        self.findings[finding] += 1

    def holds(self, value: Any) -> bool:
        with torch._C.DisableTorchFunction():
            return (
                isinstance(value, Tensor) and value.is_meta and value.untyped_storage() not in self._abstract
            )

    def lacks_values(self, tensor: Tensor) -> bool:
        return (memory := self._memory.get(tensor.untyped_storage())) is not None and memory.missing > 0

    def lost_constants(self) -> list[str]:
        """Where each tensor was made that had its values before a sleep, and lacks them now."""
        return [each.origin for each in self._memory.values() if each.is_constant and each.missing > 0]

    @property
    def used(self) -> int:
        return self.allocated - sum(each.size for each in self._memory.values() if each.pool in self._asleep)

    @contextmanager
    def use_memory_pool(self, tag: str) -> Iterator[None]:
        self._pool = tag
        yield
        self._pool = None
        for memory in self._memory.values():
            if memory.pool == tag:
                memory.is_constant = memory.missing <= 0 < memory.size and not memory.is_zero

    def get_current_usage(self) -> int:
        return sum(each.size for each in self._memory.values() if each.pool)

    def sleep(self, offload_tags: tuple[str, ...]) -> None:
        for memory in self._memory.values():
            if memory.pool:
                self._asleep.add(memory.pool)
                memory.missing = memory.missing if memory.pool in offload_tags else memory.size

    def wake_up(self, tags: list[str] | None) -> None:
        self._asleep -= set(tags or self._asleep)

    def launch(self, name: str, arguments: Any) -> None:
        """A kernel that takes addresses."""
        self.kernels.add(name)
        tensors = tensors_in(arguments)
        self._touch(name, tensors)
        if any(each.is_cpu and each.numel() for each in tensors):
            self.flag(f"{name} is given a tensor on the host, at {caller()}")

    def __torch_dispatch__(self, op: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with torch._C.DisableTorchFunction():
            is_ours = any(each.is_meta for each in tensors_in(args, kwargs)) or kwargs.get("device") == META
        if op.name() in self.python_kernels:  # which launch others
            with self, AsCuda(self):
                return self.python_kernels[op.name()](*args, **kwargs)
        with torch._C.DisableTorchFunction():
            if is_ours and _is_composite(op):  # inference mode leaves these whole
                with self:
                    return op._op_dk(_COMPOSITE, *args, **kwargs)
            if not is_ours:
                result = op(*args, **kwargs)
                if op is torch.ops.aten.clone.default and self.lacks_values(args[0]):
                    self._note(result).missing = result.nbytes
                return result
            if op is torch.ops.aten._local_scalar_dense.default and self._value(args[0]) is not None:
                return self._value(args[0]).item()
            result = self._run(op, args, kwargs)
            if not op.is_view:
                value = self._computed(op, args, kwargs, result)
                self._follow(op, args, kwargs, result)
                if value is not None and result.untyped_storage().nbytes() == value.nbytes:
                    self._note(result).value = value
            return result

    def _run(self, op: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
        """Whatever else the host reads from the device is 1, or false."""
        name = op._opname
        if op.namespace not in ("aten", "prims", "c10d"):
            self.launch(f"{op.namespace}.{name}", (args, kwargs))
            return op(*args, **kwargs) if op._schema.returns else None
        if "generator" in kwargs:
            return op(*args, **kwargs | {"generator": None})
        if name == "equal":
            return False
        if name == "_local_scalar_dense":
            return False if args[0].dtype == torch.bool else 1.0 if args[0].is_floating_point() else 1
        if name == "_to_copy" and kwargs.get("device", META) != META:
            dtype = kwargs.get("dtype") or args[0].dtype
            return _as_read(torch.empty(args[0].shape, dtype=dtype, device="cpu"))
        if name == "copy_" and args[0].is_cpu:
            return _as_read(args[0])
        return shapes.call(op, args, kwargs)

    def _value(self, tensor: Tensor) -> Tensor | None:
        """On the host, if it is known."""
        value = getattr(self._memory.get(tensor.untyped_storage()), "value", None)
        if value is not None and tensor.numel() == 1 and value.dtype == tensor.dtype:
            return value.clone().expand(tensor.shape)
        return tensor if tensor.is_cpu else None

    def _computed(self, op: Any, args: tuple, kwargs: dict, result: Any) -> Tensor | None:
        """A result of one number, if those that it comes from are known."""
        if op.namespace != "aten" or not isinstance(result, Tensor) or result.numel() != 1:
            return None
        if op._opname == "uniform_" and args[2:]:  # a dummy scale may be positive, and so pass for a real one
            return torch.tensor(args[2], dtype=result.dtype)
        if op._opname in _UNINITIALISED or any(
            self._value(each) is None for each in tensors_in(args, kwargs)
        ):
            return None
        args, kwargs = tree_map_only(Tensor, self._value, (args, kwargs))
        on_host = {"device": torch.device("cpu")} if "device" in kwargs else {}
        return op(*args, **kwargs | on_host).reshape(())

    def _follow(self, op: Any, args: tuple, kwargs: dict, result: Any) -> None:
        """An output has values if all inputs have."""
        name, schema = op._opname, op._schema.arguments
        given = dict(zip((each.name for each in schema), args, strict=False)) | kwargs
        changed = [given.get(each.name) for each in schema if each.alias_info and each.alias_info.is_write]
        written = tensors_in(changed)
        reads_own = op.namespace == "aten" and name not in _OVERWRITING and "out" not in kwargs
        read = [x for x in tensors_in(args, kwargs) if reads_own or not any(x is each for each in written)]
        if name.startswith("new_") or name.endswith("_like"):
            read = []
        self._touch(name, read + written)
        is_empty = name in _UNINITIALISED or any(map(self.lacks_values, read))
        for tensor in written:
            memory = self._note(tensor)
            memory.missing = memory.size if is_empty else memory.missing - tensor.nbytes
            memory.value = None
            memory.is_zero = name in _ZEROS and (memory.is_zero or tensor.nbytes == memory.size)
        is_abstract = self._wants_abstract or any(x.untyped_storage() in self._abstract for x in read)
        for tensor in tensors_in(result):
            if tensor.untyped_storage() not in self._memory:
                if is_abstract:
                    self._abstract.add(tensor.untyped_storage())
                memory = self._note(tensor)
                memory.missing, memory.is_zero = memory.size * is_empty, name in _ZEROS

    def _note(self, tensor: Tensor) -> Memory:
        storage = tensor.untyped_storage()
        if storage not in self._memory:
            memory = self._memory[storage] = Memory(storage.nbytes(), missing=0)
            if self.holds(tensor):
                memory.pool, memory.origin = self._pool, caller() if self._pool else ""
                self._allocate(memory.size)
                weakref.finalize(storage, self._free, memory)
        return self._memory[storage]

    def _allocate(self, size: int) -> None:
        self.allocated += size
        self.peak = max(self.peak, self.allocated)

    def _free(self, memory: Memory) -> None:
        self.allocated -= memory.size
        if memory.is_captured:
            self.flag(f"a CUDA graph still reads the freed tensor from {memory.origin}")

    def _touch(self, name: str, tensors: list[Tensor]) -> None:
        for memory in filter(None, (self._memory.get(each.untyped_storage()) for each in tensors)):
            memory.is_captured |= self.is_capturing and memory.pool is not None
            if memory.pool in self._asleep:
                self.flag(f"{name} touches memory that is asleep, at {caller()}")

    @contextmanager
    def capturing(self, *_: Any, **__: Any) -> Iterator[None]:
        self.is_capturing = True
        yield
        self.is_capturing = False

    def view_of_host(self, pinned: Tensor) -> Tensor:
        """Host memory under an address on the device. It belongs to no pool."""
        view = pinned.to(CUDA)
        self._note(view).pool = None
        return view

    def make_abstract(self, make: Callable[[], Tensor]) -> Tensor:
        self._wants_abstract = True
        try:
            return make()
        finally:
            self._wants_abstract = False


def caller() -> str:
    """The innermost line of vLLM or of the product on the stack."""
    frame = sys._getframe(1)
    while frame.f_back and not frame.f_globals.get("__name__", "").startswith(_REHEARSED):
        frame = frame.f_back
    return f"{frame.f_globals['__name__']}:{frame.f_lineno}"


@cache
def _is_composite(op: Any) -> bool:
    return torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), _COMPOSITE)


def _as_read(tensor: Tensor) -> Tensor:
    return tensor.fill_(tensor.dtype != torch.bool) if tensor.numel() <= _READABLE else tensor


def _is(device: Any, kind: str) -> bool:
    return isinstance(device, str | torch.device) and str(device).startswith(kind)


class AsCuda(TorchFunctionMode):
    """Python code asks for CUDA and gets the meta device, whose tensors then say that they are on CUDA."""

    def __init__(self, device: Device) -> None:
        super().__init__()
        self._device = device

    def __torch_function__(self, function: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        kwargs, name, device = dict(kwargs or {}), getattr(function, "__name__", ""), self._device
        if name == "__get__":
            asked = getattr(function.__self__, "__name__", "")
            if asked in _SEEMING and device.holds(args[0]):
                return _SEEMING[asked]
            return function(*args)
        if function is torch.device:
            return function(*args, **kwargs)
        if name == "pin_memory":
            return args[0]
        if name == "is_pinned":
            return True
        if name == "tolist" and device.holds(args[0]):
            return args[0].cpu().tolist()
        if name == "data_ptr" and device.holds(args[0]):
            return args[0].untyped_storage().data_ptr() + args[0].storage_offset() * args[0].itemsize
        if name == "cuda":
            function, args, kwargs = Tensor.to, (args[0], CUDA), {}
        if name == "to" and len(args) > 1 and _is(args[1], "meta"):
            return device.make_abstract(lambda: torch.empty_like(args[0], device=META))
        if function is Tensor.to and len(args) > 1 and _is(args[1], "cuda"):
            args = (args[0], META, *args[2:])
        kwargs.pop("pin_memory", None)
        if _is(kwargs.get("device"), "meta"):
            return device.make_abstract(lambda: function(*args, **kwargs))
        if _is(kwargs.get("device"), "cuda") or type(kwargs.get("device")) is int:
            if name in ("tensor", "as_tensor"):  # these would not pass through the dispatcher
                return function(*args, **kwargs | {"device": "cpu"}).to(META)
            kwargs["device"] = META
        return function(*args, **kwargs)
