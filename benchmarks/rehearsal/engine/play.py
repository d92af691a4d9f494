"""One scene: the product plans the memory, starts its engine, and twice loads, wakes, samples and sleeps."""

import gc
import importlib
import multiprocessing
import os
import tempfile
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from benchmarks.rehearsal.engine.cuda import Machine
from benchmarks.rehearsal.engine.prediction import write_prediction_head
from benchmarks.rehearsal.engine.scenes import Scene
from models.errors import UserError
from models.families import experts_of
from models.files import adapters
from models.files.weights import dtype_of, is_expert
from models.images import Image, ImageSpan
from models.parallel.regions import Bucket, Part, Regions, index_of, kind_of
from models.parallel.shards import pieces_of
from models.vision import Vision
from workers.memory.choice import choose, with_engine_share
from workers.memory.rank_parameters import parameters_of
from workers.memory.state import ByteCounter
from workers.rollout.base_model import BaseModel
from workers.settings import ParallelSettings
from workers.spec import Request, Role, Sampling, WorkerSpec

_PRELOADED = (
    *("workers.rollout.engine", "workers.rollout.gpu_worker", "vllm.model_executor.models.llama"),
    *("vllm.model_executor.models.qwen3_5", "vllm.model_executor.layers.quantization.fp8"),
    *("vllm.v1.worker.gpu_model_runner", "vllm.v1.worker.gpu.model_runner"),
    *("vllm.entrypoints.openai.cli_args", "vllm.v1.core.sched.async_scheduler", "tilelang"),
)
_GRAPH_SIZES = [4, 512]  # all of vLLM's 51 would run the same code
_LIMIT_S = 120


@dataclass
class Outcome:
    chosen: dict[str, Any] = field(default_factory=dict)  # by vLLM
    kernels: set[str] = field(default_factory=set)
    findings: list[str] = field(default_factory=list)
    refusal: str | None = None  # the product's own, which is no fault


class Rehearsal:
    """One for each process, since it changes torch for good."""

    def __init__(self, card: str) -> None:
        gc.disable()
        self._machine = Machine(card)
        for name in _PRELOADED:
            importlib.import_module(name)
        gc.freeze()
        gc.unfreeze = gc.freeze  # or each of vLLM's collections would walk all that was imported

    def play(self, scene: Scene, plant: Callable[[], None] = lambda: None) -> Outcome:
        """In a process of its own, which first calls `plant`."""
        context = multiprocessing.get_context("fork")
        answer, sender = context.Pipe(duplex=False)
        process = context.Process(target=lambda: sender.send(self._outcome(scene, plant)))
        process.start()
        sender.close()
        try:
            return answer.recv() if answer.poll(_LIMIT_S) else Outcome(findings=["the engine hangs"])
        except EOFError:
            return Outcome(findings=["the engine's process died"])
        finally:
            process.kill()
            process.join()

    def _outcome(self, scene: Scene, plant: Callable[[], None]) -> Outcome:
        outcome, device = Outcome(), self._machine.device
        self._machine.insert(scene.card)
        self._machine.has_nvcc = scene.has_nvcc
        with tempfile.TemporaryDirectory() as folder:
            os.environ["VLLM_CACHE_ROOT"] = f"{folder}/cache"
            try:
                plant()
                self._run(scene.spec(Path(folder)), outcome)
            except UserError as error:
                outcome.refusal = str(error)
            except Exception:
                device.flag(traceback.format_exc())
        outcome.findings, outcome.kernels = list(device.findings), device.kernels
        return outcome

    def _run(self, spec: WorkerSpec, outcome: Outcome) -> None:
        from workers.rollout.engine import Engine
        from workers.rollout.tower import EngineTower

        assert spec.rollout
        actor, machine, tp = spec.roles["actor"], self._machine, spec.rollout.tp
        choice = choose(spec, tp, machine.capacity, ByteCounter(torch.bfloat16.itemsize))
        settings = with_engine_share(choice, machine.capacity).rollout
        settings.engine["compilation_config"] = {"cudagraph_capture_sizes": _GRAPH_SIZES}
        shapes = _trainers_shapes(actor)
        if settings.speculate == "mtp":
            write_prediction_head(actor.config, shapes, actor.folder)
        machine.switch_on(tp)
        prefix, tower = adapters.prefix_length(actor.adapter), None
        if actor.vision:
            self._stand_in_for_the_towers_pass(actor.vision)
            tower = EngineTower(actor.vision, actor.folder, torch.bfloat16)
        engine = Engine(
            actor.config, settings, torch.bfloat16, spec.context, prefix, folder=actor.folder, tower=tower
        )
        self._engine = engine  # so that what its end frees is no finding
        (worker,) = engine.llm.collective_rpc(lambda worker: worker)
        outcome.chosen = _choices(worker)
        buckets = partial(_merged, actor) if isinstance(actor.adapter, adapters.Lora) else _synced
        for version in range(2):
            engine.load(buckets(shapes, engine.regions))
            engine.wake(version)
            self._require_values(worker)
            ended = engine.advance([_request(actor.vision)], steps=20)
            if sorted(ended.numbers) != [0, 1]:
                machine.device.flag("the samples do not end")
            engine.sleep()

    def _stand_in_for_the_towers_pass(self, vision: Vision) -> None:
        """It goes by values on the device, which has none."""
        from models.vision.tower import Tower

        device = self._machine.device

        def forward(tower: Tower, image: Image) -> Tensor:
            device.launch("tower", list(tower.parameters()))
            if any(device.lacks_values(each) or not each.numel() for each in tower.parameters()):
                device.flag("the tower has no values")
            return _on_device("features", (vision.processor.count(image), vision.width))

        Tower.forward = forward

    def _require_values(self, worker: Any) -> None:
        device = self._machine.device
        for kind, model in {"policy": worker.get_model(), "draft head": worker.get_draft_model()}.items():
            tensors = [*model.named_parameters(), *model.named_buffers()] if model is not None else []
            if lacking := [name for name, each in tensors if device.lacks_values(each)]:
                device.flag(f"the {kind} has no values in {len(lacking)} tensors, such as {lacking[0]}")
        for origin in device.lost_constants():
            device.flag(f"a sleep loses the tensor from {origin}")


def _request(vision: Vision | None) -> Request:
    ids, sampling = list(range(40)), Sampling(samples=2, max_tokens=3, stop_ids=(2,), temperature=0.7)
    if not vision:
        return Request(0, ids, 0, sampling)
    image = Image("hash", width=600, height=100)
    span = ImageSpan(image, len(ids), vision.processor.count(image))
    return Request(0, [*ids, *[vision.processor.token_id] * span.length, 5], 0, sampling, images=(span,))


def _choices(worker: Any) -> dict[str, Any]:
    config = worker.vllm_config
    layers = config.compilation_config.static_forward_context.values()
    backends = {each.get_attn_backend().get_name() for each in layers if hasattr(each, "get_attn_backend")}
    return {
        "runner": 2 if config.use_v2_model_runner else 1,
        "attention": "+".join(sorted(backends)),
        "graphs": config.compilation_config.cudagraph_mode.name,
        "head": config.model_config.head_dtype,
        "prefix cache": config.cache_config.enable_prefix_caching,
        "blocks": config.cache_config.num_gpu_blocks,
        "block size": config.cache_config.block_size,
        "sequences": config.scheduler_config.max_num_seqs,
    }


def _trainers_shapes(actor: Role) -> dict[str, tuple[int, ...]]:
    parts, experts = parameters_of(actor, ParallelSettings(), 0, 0), experts_of(actor.config)
    return {
        piece.name.replace(".experts.0.", f".experts.{expert}."): piece.shape
        for each in chain.from_iterable(parts)
        for piece in pieces_of(each)
        for expert in range(experts.count if is_expert(piece.name) else 1)
    }


def _synced(shapes: dict[str, tuple[int, ...]], regions: Regions | None) -> Iterator[Bucket]:
    """As a sync gives them: of an expert only its region, once that is known."""
    tensors = {name: _on_device(name, shape) for name, shape in shapes.items()}
    experts = {name: index_of(regions or {}, kind_of(name)) for name in filter(is_expert, shapes)}
    yield {name: each for name, each in tensors.items() if name not in experts}
    yield {name: Part(shapes[name], index, tensors[name][index]) for name, index in experts.items()}


def _merged(actor: Role, shapes: dict[str, tuple[int, ...]], regions: Regions | None) -> Iterator[Bucket]:
    """As an engine on a worker of its own merges them. The base model is one number, repeated."""
    trained = {name: _on_device(name, shape) for name, shape in shapes.items() if adapters.is_trained(name)}
    base = BaseModel(actor, torch.bfloat16, torch.device("cuda"))

    def read(names: list[str], regions: Regions) -> Iterator[tuple[str, Part]]:
        for name in names:
            whole = torch.ones((), dtype=dtype_of(name, torch.bfloat16)).expand(shapes[name])
            yield name, Part(shapes[name], index := index_of(regions, kind_of(name)), whole[index])

    base._read = read
    yield from base.merged([name for name in shapes if name not in trained], trained, regions)
    yield {name: each for name, each in trained.items() if not adapters.is_lora(name)}


def _on_device(name: str, shape: tuple[int, ...]) -> Tensor:
    return torch.ones(shape, dtype=dtype_of(name, torch.bfloat16), device="cuda")
