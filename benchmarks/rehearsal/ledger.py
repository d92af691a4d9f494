"""Watching every operator: what a GPU would refuse, and the FLOPs, bytes and memory that it would take."""

import gc
import traceback
import weakref
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch._inductor.decomposition import select_decomp_table
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from benchmarks.rehearsal import shapes
from benchmarks.rehearsal.allocator import Allocator, Block
from benchmarks.rehearsal.shapes import tensors_in

FLOPS_PER_S, BYTES_PER_S = 798e12, 3.0e12  # what an H100 reaches in a large matmul, and in a copy
GPU = torch.device("meta")
OURS = ("megatron.", "models.", "workers.", "rlhf.")
_READ_BACKS = {"_local_scalar_dense", "nonzero", "masked_select", "equal", "_unique2"}
_GATHERS = {"embedding", "index_select", "index", "gather"}  # these read only what they return
_MOST_STUCK = 2**29  # bytes; the ends of a model's segments add up to less
_MATMULS = {"mm", "bmm", "addmm", "addmm_"}


@dataclass
class Cost:
    flops: float = 0
    moved: Counter[str] = field(default_factory=Counter)  # bytes read and written, by operator
    seconds: float = 0  # each kernel's FLOPs or bytes at the rates above, whichever takes longer
    peak: int = 0  # bytes of live tensors
    reserved: int = 0  # the most bytes of the allocator's segments
    to_host: int = 0  # bytes


class Ledger(TorchDispatchMode):
    """The meta device is the GPU, and the CPU is the host."""

    def __init__(self) -> None:
        super().__init__()
        self.phase, self.in_micro_batch = "start", False
        self.held = self.pinned = 0  # bytes on the GPU, and in the host's pinned memory
        self.costs: dict[str, Cost] = defaultdict(Cost)
        self.findings: Counter[str] = Counter()
        self._live: dict[int, int] = {}  # bytes, by storage
        self.allocator = Allocator(0)
        self._blocks: dict[int, Block] = {}  # by storage
        self._dead: list[int] = []  # storages: the garbage collector may report one within the allocator
        self._host_originals: dict[int, Tensor] = {}  # by the storage of their copies, which have no values
        self._variants: set[tuple] = set()

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Otherwise Dynamo would skip every function."""
        return True

    def begin(self, capacity: int) -> None:
        """Forget the counts so far, and start on an empty GPU of so many bytes. Compiled graphs stay."""
        gc.collect()
        gc.freeze()  # or each later collection would walk all that was imported and compiled
        self.costs.clear()
        self.findings.clear()
        self._live, self.held, self.pinned = dict.fromkeys(self._live, 0), 0, 0
        self.allocator, self._blocks = Allocator(capacity), {}

    @contextmanager
    def during(self, **state: Any) -> Iterator[None]:
        before = {name: getattr(self, name) for name in state}
        vars(self).update(state)
        try:
            yield
        finally:
            vars(self).update(before)

    def flag(self, what: str) -> None:
        modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(None))
        module = next((name for name in modules if name.startswith(OURS)), "?")
        self.findings[f"{self.phase}: {what}, in {module}"] += 1

    def __torch_dispatch__(self, op: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, op.overloadpacket.__name__
        inputs = tensors_in(args, kwargs)
        if any(each.is_meta for each in inputs):
            if (stand_in := self._read_back(name, args, kwargs)) is not None:
                return stand_in
            takes_host_tensors = name == "copy_" or (name in ("index", "index_put_") and args[0].is_meta)
            if not takes_host_tensors and any(each.is_cpu and each.ndim for each in inputs):
                self.flag(f"mixed devices in {name}")
                args = tuple(each.to(GPU) if isinstance(each, Tensor) else each for each in args)
        flops = self._flops(op, name, args)
        # The meta device lacks this kernel.
        result = kwargs["out"] if op is torch.ops.aten.addmm.dtype_out else shapes.call(op, args, kwargs)
        outputs = [each for each in tensors_in(result) if each.is_meta and not each._is_zerotensor()]
        if name == "_to_copy" and outputs and args[0].is_cpu:
            self._host_originals[result.untyped_storage()._cdata] = args[0]
        moves_nothing = (
            op.is_view or op.namespace == "c10d" or "empty" in name or name in ("_unsafe_view", "set_")
        )
        touched = outputs * 2 if name in _GATHERS else inputs + outputs
        self.charge(name, [] if moves_nothing else touched, flops)
        for output in outputs:
            self.note(output.untyped_storage())
        return result

    def _read_back(self, name: str, args: tuple, kwargs: dict[str, Any]) -> Any:
        """If the operator makes the host wait for the GPU's values: something in their place."""
        to_host = (name == "_to_copy" and kwargs.get("device", GPU) != GPU) or (
            name == "copy_" and args[0].is_cpu
        )
        by_mask = name.startswith("index") and any(each.dtype == torch.bool for each in tensors_in(args[1:2]))
        waits = to_host and not kwargs.get("non_blocking")
        if self.in_micro_batch and (waits or by_mask or name in _READ_BACKS):
            self.flag("a read-back to the host within a micro-batch")
        if to_host:
            self.costs[self.phase].to_host += args[0].nbytes
            self._note_peak()
            return args[0] if name == "copy_" else torch.empty(args[0].shape, dtype=args[0].dtype)
        if name == "_local_scalar_dense":
            return 2.0 if args[0].is_floating_point() else 2  # as a gradient's norm, this is clipped
        return None

    def _flops(self, op: Any, name: str, args: tuple) -> float:
        if name in _MATMULS and args[0].is_meta:
            *added, left, right = tensors_in(args)
            takes_float32 = op is torch.ops.aten.addmm.dtype_out
            if left.dtype != right.dtype or (added and added[0].dtype != left.dtype and not takes_float32):
                self.flag("a matmul of two dtypes")
            return 2 * left.numel() * right.shape[-1]
        if name == "_grouped_mm":  # the meta kernel refuses what the real one does
            return 2 * args[0].numel() * args[1].shape[-1]
        if not name.startswith("_varlen_attn"):
            return 0
        backward = name.endswith("backward")
        query = args[1] if backward else args[0]
        _, heads, width = query.shape
        if query.dtype not in (torch.bfloat16, torch.float16) or width % 8 or width > 256:
            self.flag(f"FlashAttention refuses {query.dtype} with heads of {width}")
        bounds = [each for each in tensors_in(args) if each.dtype == torch.int32]
        queries, keys = (self.host_original(each).diff().double() for each in bounds)
        pairs = float((queries * keys - queries * (queries - 1) / 2).sum())
        return (10 if backward else 4) * heads * width * pairs

    def host_original(self, copy: Tensor) -> Tensor:
        return self._host_originals[copy.untyped_storage()._cdata]

    def charge(self, name: str, touched: list[Tensor], flops: float = 0) -> None:
        """Count one kernel."""
        moved = sum(min(each.nbytes, each.untyped_storage().nbytes()) for each in touched if each.is_meta)
        cost = self.costs[self.phase]
        cost.flops += flops
        cost.moved[name] += moved
        cost.seconds += max(flops / FLOPS_PER_S, moved / BYTES_PER_S)
        self._note_peak()

    def note(self, storage: torch.UntypedStorage) -> None:
        """Count a storage that may be new, or have another size."""
        if storage.device != GPU:
            return
        if (key := storage._cdata) not in self._live:
            weakref.finalize(storage, self._forget, key)
        if (size := storage.nbytes()) != self._live.get(key, 0):
            self._dead.append(key)
            self._free_the_dead()
            if size:
                self._blocks[key] = self.allocator.allocate(size)
            if self.allocator.reserved > self.allocator.capacity:
                self.flag("out of memory")
        self.held += size - self._live.get(key, 0)
        self._live[key] = size
        self._note_peak()

    def empty_cache(self) -> None:
        self._free_the_dead()
        self.allocator.empty_cache()

    def check_room_for_engine(self) -> None:
        """vLLM takes its memory from the driver, so it gets none that torch has kept."""
        self._free_the_dead()
        if (stuck := self.allocator.reserved - self.allocator.allocated) > _MOST_STUCK:
            self.flag(f"torch keeps unused memory from the engine ({stuck / 2**30:.1f} GiB)")

    def _free_the_dead(self) -> None:
        while self._dead:
            if block := self._blocks.pop(self._dead.pop(), None):
                self.allocator.free(block)

    def _note_peak(self) -> None:
        cost = self.costs[self.phase]
        cost.peak, cost.reserved = max(cost.peak, self.held), max(cost.reserved, self.allocator.reserved)

    def _forget(self, key: int) -> None:
        self.held -= self._live.pop(key)
        self._dead.append(key)
        self._host_originals.pop(key, None)

    def compile(self, function: Callable, dynamic: bool | None = None, options: Any = None) -> Callable:
        """`torch.compile` with Dynamo's real guards and Inductor's choice of what to save for backward."""

        def backend(graph: Any, example: list[Any]) -> Any:
            self._check_variant(function.__name__, graph)
            return aot_autograd(
                fw_compiler=self._as_one_kernel,
                partition_fn=min_cut_rematerialization_partition,
                decompositions=select_decomp_table(),
            )(graph, example)

        return torch.compile(function, dynamic=dynamic, backend=backend)

    def _check_variant(self, name: str, graph: Any) -> None:
        """A graph must be new in more than its inputs' first size, and fixed in all other sizes."""
        inputs = tensors_in([node.meta["example_value"] for node in graph.graph.find_nodes(op="placeholder")])
        if any(isinstance(size, torch.SymInt) for each in inputs for size in each.shape[1:]):
            self.flag(f"{name} is compiled for any width, which costs it vector loads")
        forms = [
            (str(each.shape[not isinstance(each, torch.nn.Parameter) :]), each.dtype, each.requires_grad)
            for each in inputs
        ]
        forms += [(str(each.stride()), str(each.storage_offset())) for each in inputs]
        constants = [str(node.args) for node in graph.graph.nodes if node.op != "placeholder"]
        variant = (name, *forms, *constants, torch.is_grad_enabled())
        if variant in self._variants:
            self.flag(f"{name} is compiled again for a new length")
        self._variants.add(variant)

    def _as_one_kernel(self, graph: Any, _: Any) -> Callable:
        def run(args: list[Any]) -> Any:
            with _disable_current_modes(), shapes.Remembering():
                result = graph(*args)
            fresh = [each for each in tensors_in(result) if not any(each is arg for arg in args)]
            self.charge("compiled", tensors_in(args) + [each for each in fresh if each._base is None])
            for each in fresh:
                self.note(each.untyped_storage())
            args.clear()
            return result

        vars(run)["_boxed_call"] = True
        return run
