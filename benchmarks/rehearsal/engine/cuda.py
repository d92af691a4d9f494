"""What makes torch and vLLM believe in a card: its driver, NVML, streams, graphs, kernels and peers."""

import ctypes
import functools
import importlib
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from importlib.machinery import PathFinder
from importlib.util import find_spec, module_from_spec
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest.mock import MagicMock

import torch
import torch.distributed as dist
import torch.fx.experimental._config
from torch import Tensor
from triton.backends.compiler import GPUTarget
from triton.runtime import autotuner, driver, jit

from benchmarks.rehearsal.engine.device import META, AsCuda, Device, caller
from workers.cluster.environment import FIXED
from workers.settings import GPU_GIB


@dataclass(frozen=True)
class Card:
    name: str
    capability: tuple[int, int]
    processors: int
    shared_kib: int
    has_nvlink: bool = True


CARDS = {
    "a100": Card("NVIDIA A100-SXM4-80GB", (8, 0), 108, 163),
    "l40s": Card("NVIDIA L40S", (8, 9), 142, 99, has_nvlink=False),
    "h100": Card("NVIDIA H100 80GB HBM3", (9, 0), 132, 227),
    "b200": Card("NVIDIA B200", (10, 0), 148, 227),
}
_EXTENSIONS = (
    *("_C_stable_libtorch", "_moe_C_stable_libtorch", "_flashmla_C", "_flashmla_extension_C"),
    *("vllm_flash_attn._vllm_fa2_C", "vllm_flash_attn._vllm_fa3_C", "cumem_allocator"),
)
_REMEMBER_THE_CARD = ("vllm.platforms", "vllm.utils.flashinfer", "vllm.utils.deep_gemm", "vllm.v1.attention")
# Of the kernels that return tensors, those for which vLLM gives no shapes.
_OUTPUTS: dict[str, Callable[..., tuple[Tensor, ...]]] = {
    "_moe_C::grouped_topk": lambda scores, groups, kept_groups, chosen, *_: tuple(
        scores.new_empty(len(scores), chosen, dtype=each) for each in (torch.float32, torch.int32)
    ),
    "_flashmla_C::sparse_prefill_fwd": lambda queries, cache, selected, scale, width, *_: (
        queries.new_empty(*queries.shape[:2], width),
        *(queries.new_empty(queries.shape[:2], dtype=torch.float32) for _ in range(2)),
    ),
    "_flashmla_C::sparse_decode_fwd": lambda queries, *_: (
        queries.new_empty(*queries.shape[:3], 512),
        queries.new_empty(len(queries), queries.shape[2], queries.shape[1], dtype=torch.float32),
        *(queries.new_empty(size, dtype=torch.int32) for size in ((1, 8), len(queries) + 1)),
    ),
    "_flashmla_extension_C::get_mla_decoding_metadata_dense_fp8": lambda lengths, *_: (
        lengths.new_empty(1, 8),
        lengths.new_empty(len(lengths) + 1),
    ),
    "_flashmla_extension_C::fwd_kvcache_mla_fp8": lambda queries, cache, width, *_: (
        queries.new_empty(*queries.shape[:3], width, dtype=torch.bfloat16),
        queries.new_empty(len(queries), queries.shape[2], queries.shape[1], dtype=torch.float32),
    ),
}


class Inert:
    """A stream, an event or a graph."""

    cuda_stream = stream_id = 0

    def __init__(self, *_: Any, **__: Any) -> None: ...

    def __getattr__(self, name: str) -> Callable:
        if name.startswith("_"):
            raise AttributeError(name)
        return lambda *_, **__: self

    def __enter__(self) -> "Inert":
        return self

    def __exit__(self, *_: Any) -> None: ...


class _Generator(torch.Generator):
    def __new__(cls, device: Any = None) -> "_Generator":
        return super().__new__(cls)

    def get_offset(self) -> int:
        return 0

    def set_offset(self, offset: int) -> None: ...


class Machine:
    """A node with eight cards of a kind, of which this process sees one. Make it before vLLM is imported."""

    def __init__(self, card: str) -> None:
        self.device, self.has_nvcc = Device(), False
        self.insert(card)
        os.environ.update(FIXED, CUDA_VISIBLE_DEVICES="0", RANK="0", LOCAL_RANK="0", VLLM_HOST_IP="127.0.0.1")
        os.environ.update(VLLM_DISABLE_PYNCCL="1", VLLM_LOGGING_LEVEL="CRITICAL")
        _load_empty_driver()
        which = shutil.which
        shutil.which = lambda name, *more, **options: (
            (name if self.has_nvcc else None)
            if Path(name).name in ("nvcc", "ninja", "c++")
            else which(name, *more, **options)
        )
        self._pretend_torch()
        self._pretend_nvml()
        flags = sys.getdlopenflags()
        sys.setdlopenflags(os.RTLD_LAZY)  # the driver's functions are never called
        for name in _EXTENSIONS:
            importlib.import_module(f"vllm.{name}")
        sys.setdlopenflags(flags)
        self._pretend_kernels()
        self._pretend_flashinfer()
        self._pretend_deep_gemm()

    def insert(self, name: str) -> None:
        """vLLM forgets what it has asked of an earlier card, but for a few constants set on import."""
        self.card, self.capacity = CARDS[name], GPU_GIB[name] * 2**30
        (major, minor), active = self.card.capability, MagicMock()
        active.get_current_target.return_value = GPUTarget("cuda", 10 * major + minor, 32)
        active.utils.get_device_properties.return_value = {
            "max_shared_mem": 1024 * self.card.shared_kib,
            "multiprocessor_count": self.card.processors,
        }
        driver.set_active(active)
        modules = [module for name, module in sys.modules.items() if name.startswith(_REMEMBER_THE_CARD)]
        values = [value for module in modules for value in vars(module).values()]
        if platform := sys.modules.get("vllm.platforms.cuda"):
            values.append(platform.CudaPlatform.get_device_capability.__func__)
        for value in values:
            if isinstance(value, functools._lru_cache_wrapper):
                value.cache_clear()

    def switch_on(self, ranks: int) -> None:
        """From here on this process is rank 0 of so many, and CUDA's tensors are the device's."""
        from vllm.distributed.device_communicators import custom_all_reduce, shm_broadcast

        dist.Backend.backend_capability["fake"].append("meta")
        dist.init_process_group("fake", store=dist.HashStore(), rank=0, world_size=ranks)
        new_group = dist.new_group
        dist.new_group = lambda ranks=None, **_: new_group(ranks, backend="fake")
        shm_broadcast.MessageQueue.create_from_process_group = lambda *_, **__: None
        for module in custom_all_reduce, sys.modules["vllm.distributed.parallel_state"]:
            module.in_the_same_node_as = lambda group, *_, **__: [True] * group.size()
        custom_all_reduce.CustomAllreduce.create_shared_buffer = lambda *_, **__: [0] * ranks
        custom_all_reduce.ops = MagicMock(
            meta_size=lambda: 0,
            get_graph_buffer_ipc_meta=lambda _: ([], []),
            all_reduce=lambda *given: self.device.launch("custom all-reduce", given),
        )
        dist.broadcast_object_list = lambda *_, **__: None

        torch.Generator = _Generator
        # torch would put the default device beneath all other modes, where ours cannot see it.
        context = torch.utils._device.DeviceContext
        context.__enter__ = _enter_default_device
        context.__exit__ = _leave_default_device
        sys.addaudithook(self._keep_to_this_machine)
        self.device.__enter__()
        AsCuda(self.device).__enter__()

    def _keep_to_this_machine(self, event: str, arguments: tuple) -> None:
        if event in ("socket.getaddrinfo", "socket.connect"):
            self.device.flag(f"the network is used, at {caller()}")
            raise OSError("a rehearsal has no network")

    def _pretend_torch(self) -> None:
        device = self.device

        def properties(*_: Any) -> Any:
            card, shared = self.card, 1024 * self.card.shared_kib
            return SimpleNamespace(
                **dict(zip(("major", "minor"), card.capability, strict=True)),
                **{"name": card.name, "total_memory": self.capacity, "is_integrated": False},
                **{"multi_processor_count": card.processors, "shared_memory_per_block_optin": shared},
                **{"warp_size": 32, "max_threads_per_multi_processor": 2048},
            )

        def reset_peak(*_: Any) -> None:
            device.peak = device.allocated

        answers = {
            "is_available": lambda: True,
            "device_count": lambda: 1,
            "get_device_properties": properties,
            "get_device_capability": lambda *_, **__: self.card.capability,
            "get_device_name": lambda *_: self.card.name,
            "can_device_access_peer": _invisible_peer,
            "is_current_stream_capturing": lambda: device.is_capturing,
            "graph": device.capturing,
            "graph_pool_handle": lambda: (0, 1),
            "reset_peak_memory_stats": reset_peak,
            "max_memory_allocated": lambda *_: device.peak,
            "memory_stats": lambda *_: {"allocated_bytes.all.peak": device.peak},
            **dict.fromkeys(("memory_reserved", "memory_allocated"), lambda *_: device.allocated),
            **dict.fromkeys(
                ("mem_get_info", "get_memory_info"), lambda *_: (self.capacity - device.used, self.capacity)
            ),
            **dict.fromkeys(("current_device", "current_device_index"), lambda: 0),
            **dict.fromkeys(("Stream", "Event", "CUDAGraph", "stream", "device", "device_index"), Inert),
            **dict.fromkeys(("current_stream", "default_stream", "set_stream"), Inert),
            **dict.fromkeys(("synchronize", "empty_cache", "set_device", "set_device_index"), Inert),
            **dict.fromkeys(("manual_seed_all", "_lazy_init"), Inert),
        }
        for module in torch.cuda, torch.accelerator:
            vars(module).update({name: answers[name] for name in answers.keys() & vars(module).keys()})
        torch.Event = torch.Stream = Inert
        Tensor.record_stream = lambda *_: None
        torch._C._accelerator_setAllocatorSettings = Inert
        torch.compile = lambda function=None, **_: function or (lambda later: later)
        register = torch.library.Library.impl

        def note_kernel(
            library: Any, name: str, kernel: Callable, dispatch_key: str = "", **more: Any
        ) -> None:
            if library.ns.startswith("vllm") and dispatch_key in ("CUDA", "CompositeExplicitAutograd"):
                device.python_kernels[f"{library.ns}::{name}"] = kernel
            register(library, name, kernel, dispatch_key, **more)

        torch.library.Library.impl = note_kernel
        # On the meta device all storages have the address 0.
        address = torch.UntypedStorage.data_ptr
        torch.UntypedStorage.data_ptr = lambda own: own._cdata << 8 if own.device == META else address(own)

    def _pretend_nvml(self) -> None:
        nvml = MagicMock(NVML_P2P_STATUS_OK=True, NVMLError=OSError, __spec__=None)
        nvml.nvmlDeviceGetCount = lambda: 8
        nvml.nvmlDeviceGetName = lambda _: self.card.name
        nvml.nvmlDeviceGetCudaComputeCapability = lambda _: self.card.capability
        nvml.nvmlDeviceGetMemoryInfo = lambda _: SimpleNamespace(total=self.capacity)
        nvml.nvmlDeviceGetP2PStatus = lambda *_: self.card.has_nvlink
        # To import the package would import vLLM, which chooses its platform at once.
        package = module_from_spec(
            PathFinder.find_spec("vllm.third_party", find_spec("vllm").submodule_search_locations)
        )
        package.pynvml = nvml
        sys.modules.update({"vllm.third_party": package, "vllm.third_party.pynvml": nvml})

    def _pretend_kernels(self) -> None:
        """Nothing is compiled. The kernels' arguments are still held against their signatures."""

        def launch(kernel: Any, *args: Any, grid: Any, warmup: bool, **options: Any) -> None:
            while not isinstance(kernel, jit.JITFunction):
                kernel = kernel.fn
            kernel.signature.bind_partial(*args, **{x: options[x] for x in options.keys() & kernel.arg_names})
            self.device.launch(f"triton.{kernel.__name__}", (args, options))

        jit.JITFunction.run = autotuner.Autotuner.run = launch

        from vllm.compilation import compiler_interface, decorators
        from vllm.device_allocator import cumem
        from vllm.model_executor.kernels.linear.cute_dsl import ll_bf16
        from vllm.vllm_flash_attn import flash_attn_interface

        decorators._should_ignore_torch_compile = lambda _: True
        compiler_interface.trigger_inductor_lazy_init = Inert
        cumem.CuMemAllocator.get_instance = staticmethod(lambda: self.device)
        vars(torch.ops._C).update(
            weak_ref_tensor=Tensor.detach, get_cuda_view_from_cpu_tensor=self.device.view_of_host
        )
        ll_bf16.ll_bf16_gemm_kernel.warmup = lambda **_: self.device.flag(
            "other models' routers are compiled"
        )
        ll_bf16.ll_bf16_gemm = lambda rows, weight: (rows @ weight.T).float()
        for name, outputs in _OUTPUTS.items():
            torch.library.register_fake(name, outputs)
        torch.fx.experimental._config.meta_nonzero_assume_all_nonzero = True
        for module in flash_attn_interface, sys.modules["vllm.vllm_flash_attn"]:
            module.flash_attn_varlen_func = self._flash_attention
            module.get_scheduler_metadata = lambda *_, **__: torch.zeros(1, dtype=torch.int32, device="cuda")
            module.compile_flash_attn_varlen_func_from_specs = Inert

    def _pretend_flashinfer(self) -> None:
        from flashinfer import gdn_prefill
        from flashinfer.jit import core, env

        def build(spec: Any) -> MagicMock:
            self.device.kernels.add(f"FlashInfer {spec.name.partition('_dtype')[0]}")
            if not self.has_nvcc:
                self.device.flag("FlashInfer compiles a kernel, and there is no nvcc")
            if "trtllm" in spec.name or "fmha_gen" in spec.name:
                self.device.flag("FlashInfer downloads a kernel")
            return MagicMock()

        core.JitSpec.build_and_load = build
        core.current_compilation_context.TARGET_CUDA_ARCHS = {(8, "0"), (8, "9"), (9, "0a"), (10, "0a")}
        self._sources = tempfile.TemporaryDirectory()
        env.FLASHINFER_GEN_SRC_DIR = Path(self._sources.name)
        # This one is written in CuTe's Python, which needs no nvcc.
        gdn_prefill.chunk_gated_delta_rule = lambda v, initial_state, output_final_state, **_: (
            (v, initial_state) if output_final_state else v
        )

    def _pretend_deep_gemm(self) -> None:
        """The kernels of sparse attention's indexer. The real module cannot be imported without nvcc."""
        from vllm.utils import deep_gemm

        def scores(name: str, query: Tensor, keys: int, *given: Any) -> Tensor:
            self.device.launch(f"DeepGEMM {name}", (query, given))
            return query.new_zeros(query.shape[:-2].numel(), keys, dtype=torch.float32)

        kernels = SimpleNamespace(
            get_mk_alignment_for_contiguous_layout=lambda: 128,
            fp8_fp4_mqa_logits=lambda q, kv, *rest, **_: scores("prefill", q[0], len(kv[0]), kv, rest),
            fp8_fp4_paged_mqa_logits=lambda q, *rest, **_: scores("decode", q[0], rest[-1], rest),
            get_paged_mqa_logits_metadata=lambda lengths, _, count: lengths.new_zeros(count + 1, 2),
        )
        deep_gemm._import_deep_gemm = lambda: kernels
        imports = sys.modules["vllm.utils.import_utils"]
        has_module = imports._has_module
        imports._has_module = lambda name: name == "deep_gemm" or has_module(name)

    def _flash_attention(self, q: Tensor, k: Tensor, v: Tensor, *_: Any, **options: Any) -> Any:
        self.device.launch(f"FlashAttention-{options.get('fa_version', 2)}", (q, k, v, options))
        out = q.new_zeros(*q.shape[:2], v.shape[-1]) if options.get("out") is None else options["out"]
        sums = q.new_zeros(q.shape[1], len(q), dtype=torch.float32)
        return (out, sums) if options.get("return_softmax_lse") else out


def _invisible_peer(*_: int) -> bool:
    raise AssertionError("Invalid peer device id")


def _enter_default_device(context: Any) -> Any:
    context.old_device, torch.utils._device.CURRENT_DEVICE = (
        torch.utils._device.CURRENT_DEVICE,
        context.device,
    )
    return torch.overrides.TorchFunctionMode.__enter__(context)


def _leave_default_device(context: Any, *error: Any) -> None:
    torch.utils._device.CURRENT_DEVICE = context.old_device
    torch.overrides.TorchFunctionMode.__exit__(context, *error)


def _load_empty_driver() -> None:
    """vLLM's extensions link to it. Once loaded, they declare their kernels and say which card has which."""
    with tempfile.TemporaryDirectory() as folder:
        library = f"{folder}/libcuda.so.1"
        command = ["cc", "-shared", "-Wl,-soname,libcuda.so.1", "-o", library, "-x", "c", os.devnull]
        subprocess.run(command, check=True, timeout=60)
        ctypes.CDLL(library, os.RTLD_GLOBAL)
