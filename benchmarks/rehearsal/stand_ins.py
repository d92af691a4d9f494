"""What makes the product and Megatron believe in a GPU, in other ranks and in an engine."""

import importlib
import sys
import types
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import nullcontext
from typing import Any
from unittest.mock import MagicMock

import torch
import torch.distributed as dist
from torch import Tensor

from benchmarks.rehearsal import kernels
from benchmarks.rehearsal.ledger import GPU, OURS, Ledger

CAPACITY = 79 * 2**30
_ASK_FOR_CUDA = (
    *("megatron.core", "workers.training", "workers.colocation", "workers.offload", "workers.cpu"),
    *("models.parallel.stage", "models.parallel.layers", "models.parallel.grouped"),
)


def wrap(owner: Any, name: str, wrapper: Callable) -> None:
    """Replace a function by `wrapper(original, ...)`."""
    original = getattr(owner, name)
    setattr(owner, name, lambda *args, **kwargs: wrapper(original, *args, **kwargs))


def _overlay(module: Any, **replaced: Any) -> types.ModuleType:
    result = types.ModuleType(module.__name__)
    vars(result).update(replaced, __getattr__=lambda name: getattr(module, name))
    return result


def _asked_by_ours(depth: int) -> bool:
    return sys._getframe(depth + 1).f_globals["__name__"].startswith(OURS)


def _cat(tensors: list[Tensor], *args: Any, **kwargs: Any) -> Tensor:
    """Pinned memory has no content here, so none is copied."""
    if tensors[0].dtype == torch.uint8 and tensors[0].is_cpu:
        return torch.empty(sum(map(len, tensors)), dtype=torch.uint8)
    return torch.cat(tensors, *args, **kwargs)


def pretend_gpu(ledger: Ledger) -> None:
    """Only the product and Megatron see it: Dynamo must not. Call this before any model is imported."""

    def factory(make: Callable) -> Callable:
        def create(*args: Any, device: Any = None, pin_memory: bool = False, **more: Any) -> Tensor:
            if not pin_memory:
                return make(*args, device=GPU if "cuda" in str(device) else device, **more)
            ledger.pinned += 1 << (args[0] - 1).bit_length()  # as torch rounds it
            return make(1, **more).expand(*args)

        return create

    cuda = _overlay(
        torch.cuda,
        is_available=lambda: True,
        current_device=lambda: GPU,
        stream=nullcontext,
        is_current_stream_capturing=lambda: False,
        mem_get_info=lambda: (CAPACITY - ledger.held, CAPACITY),
        empty_cache=ledger.empty_cache,
        get_device_capability=lambda *_: (9, 0),
        **dict.fromkeys(("synchronize", "current_stream", "Stream"), MagicMock()),
    )
    factories = {name: factory(getattr(torch, name)) for name in ("empty", "zeros", "ones", "tensor")}
    stand_in = _overlay(torch, cuda=cuda, compile=ledger.compile, cat=_cat, **factories)
    importlib.import_module("models.parallel.compiled").torch = stand_in  # `fused` decides on import
    for name in "workers.training.rank", "models.llama.model", "megatron.core.optimizer":
        importlib.import_module(name)
    for name, module in list(sys.modules.items()):
        if name.startswith(_ASK_FOR_CUDA) and vars(module).get("torch") is torch:
            module.torch = stand_in

    kernels.install()
    sys.modules["models.kernels.choice"].torch = stand_in
    sys.modules["models.parallel.stage"].Stage.load = lambda *_, **__: None
    checkpoint = sys.modules["workers.training.checkpoint"]
    checkpoint.ThreadPoolExecutor = _ThisThread  # the ledger sees no other
    checkpoint._append = lambda file, block, crc: crc
    chunk_logits = sys.modules["models.parallel.heads"].CHUNK_LOGITS
    chunk_logits["meta"] = chunk_logits["cuda"]
    for kind in torch.Tensor, torch.UntypedStorage:
        kind.is_cuda = property(lambda own: own.device == GPU and _asked_by_ours(1))
    wrap(Tensor, "type", lambda ask, own, *to: ask(own, *to) if to else ask(own).replace("meta", "cuda"))

    # Offloading works on storages, and on the meta device all of them have the address 0.
    storage = torch.UntypedStorage
    wrap(
        storage,
        "data_ptr",
        lambda ask, own: own._cdata if own.device == GPU and _asked_by_ours(2) else ask(own),
    )
    wrap(storage, "resize_", lambda resize, own, size: (resize(own, size), ledger.note(own))[0])

    # These two work in place, and the meta device lacks their coalesced forms.
    buffers = sys.modules["megatron.core.distributed.param_and_grad_buffer"]
    buffers.dist_reduce_scatter_func = buffers.dist_all_gather_func = lambda *_, **__: None
    dist.Backend.backend_capability["fake"].append("meta")
    wrap(dist, "init_process_group", lambda init, _, **options: init("fake", **options))
    wrap(dist, "new_group", lambda new, ranks=None, **_: new(ranks, backend="fake"))


class _ThisThread(ThreadPoolExecutor):
    def submit(self, function: Callable, *args: Any) -> Future:
        done: Future = Future()
        done.set_result(function(*args))
        return done


class OtherRanks:
    """Answers for the pipeline's other stages, and tells the ledger what lies within a micro-batch."""

    def __init__(self, ledger: Ledger) -> None:
        from megatron.core.pipeline_parallel.p2p_communication import P2PCommunicator

        from models.parallel import dispatch, gather
        from workers.training import model, optimizer

        self._ledger = ledger
        self.hidden_size, self.shapes = 0, {}  # `shapes` has the whole model's tensors
        self._packed: list[list[int]] = []  # the shape of each micro-batch's hidden states
        self._arriving: list[list[int]] = []  # those still to come from the stage before, and from the next
        self._returning: list[list[int]] = []
        wrap(model, "pack", self._pack)
        wrap(
            model, "get_forward_backward_func", lambda choose: lambda **options: self._run(choose(), options)
        )
        wrap(P2PCommunicator, "_communicate_shapes", self._exchange_shapes)
        wrap(dist, "all_gather_object", self._gather_alike)
        wrap(gather, "_whole_shapes", self._whole_shapes)
        # With expert parallelism the host must read the messages' sizes. Here all ranks' loads are even.
        wrap(dispatch, "_message_sizes", self._even_messages)
        wrap(optimizer.Optimizer, "step", self._update)

    def _pack(self, pack: Callable, *args: Any) -> Any:
        from megatron.core import parallel_state

        packed, tp = pack(*args), parallel_state.get_tensor_model_parallel_world_size()
        self._packed.append([len(packed.ids) // tp, 1, self.hidden_size])
        return packed

    def _run(self, schedule: Callable, options: dict[str, Any]) -> Any:
        from megatron.core.pipeline_parallel.schedules import get_schedule_table

        count = options["num_microbatches"]
        chunks = [getattr(chunk, "module", chunk) for chunk in options["model"]]  # without DDP
        shapes = (self._packed + self._packed[-1:] * count)[:count]  # a filler is packed only once
        self._packed = []
        # Interleaving takes a round of micro-batches through each chunk in turn, and back in reverse.
        table = get_schedule_table(count, len(chunks), chunks[0].config.pipeline_model_parallel_size)
        self._arriving = [shapes[index] for index, chunk in table if not chunks[chunk].pre_process]
        self._returning = [shapes[index] for index, chunk in table if not chunks[~chunk].post_process]
        with self._ledger.during(in_micro_batch=True):
            return schedule(**options)

    def _exchange_shapes(
        self, _: Callable, own: Any, sent: Any, returned: Any, before: bool, after: bool
    ) -> Any:
        """Megatron reads these back from the GPU, which variable lengths cannot avoid."""
        return self._arriving.pop(0) if before else None, self._returning.pop(0) if after else None

    def _even_messages(self, _: Callable, goes: Tensor, ranks: Tensor) -> tuple[list[int], list[int], int]:
        (size, tokens), chosen = goes.shape, ranks.shape[1]
        sizes = [max(1, round(tokens * (1 - (1 - 1 / size) ** chosen)))] * size
        return sizes, sizes, ranks.numel()

    def _gather_alike(self, _: Callable, gathered: list[Any], own: Any, group: Any = None) -> None:
        gathered[:] = [own] * len(gathered)

    def _whole_shapes(self, own: Callable, stages: Any, kind: Any) -> dict[str, tuple[int, ...]]:
        others = self.shapes.items() if kind.group.size() > 1 else ()
        return {name: shape for name, shape in others if kind.keep(name)} | own(stages, kind)

    def _update(self, step: Callable, optimizer: Any, lr: float) -> float:
        with self._ledger.during(phase=self._ledger.phase.replace("train", "update")):
            return step(optimizer, lr)


class Engine:
    """Holds an engine's memory while it is awake, and checks what a sync gives it."""

    def __init__(self, ledger: Ledger, shapes: dict[str, tuple[int, ...]], weight_bytes: int) -> None:
        self._ledger, self._shapes, self._weight_bytes = ledger, shapes, weight_bytes
        self._weights: Tensor | None = None
        self.version: int | None = None
        self.regions = None  # as in a first sync, which gives whole tensors

    def sleep(self) -> None:
        if self._weights is not None:
            self._weights = self.version = None
            self._ledger.empty_cache()  # as vLLM does

    def load(self, buckets: Iterable[dict[str, Tensor]]) -> None:
        self._ledger.check_room_for_engine()
        self._weights = torch.empty(self._weight_bytes, dtype=torch.uint8, device=GPU)
        given = {}
        for bucket in buckets:
            if not all(each.is_meta and each.untyped_storage().nbytes() for each in bucket.values()):
                self._ledger.flag("the engine is given weights that are not on the GPU")
            given |= {name: tuple(each.shape) for name, each in bucket.items()}
            self._ledger.charge("copy_", list(bucket.values()) * 2)
        if given != self._shapes:
            self._ledger.flag("the engine is given other tensors than transformers' model has")

    def wake(self, version: int) -> None:
        self._ledger.check_room_for_engine()
        self.version = version
