"""One rank's step: forward passes, training and a checkpoint for every role, and then the sync."""

import tempfile
import warnings
from dataclasses import dataclass, field, replace
from math import lcm
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.testing._internal.distributed.fake_pg import FakeStore
from transformers import AutoModelForCausalLM
from transformers.core_model_loading import revert_weight_conversion

from benchmarks.rehearsal import vision
from benchmarks.rehearsal.ledger import GPU, Cost, Ledger
from benchmarks.rehearsal.stand_ins import CAPACITY, Engine, OtherRanks, pretend_gpu
from benchmarks.rehearsal.workloads import Episodes
from benchmarks.workloads import Workload
from workers.balance import micro_batches
from workers.batch import Batch
from workers.settings import AdamSettings, LayoutSettings, ParallelSettings, RolloutSettings
from workers.spec import Role, WorkerSpec


@dataclass(frozen=True)
class Scene:
    workload: Workload
    parallel: ParallelSettings = field(default_factory=ParallelSettings)
    rank: int = 0
    dtype: str = "auto"
    reward_model: bool = False
    engine_tp: int | None = None  # by default the trainer's
    workers: int | None = None  # by default, as few as the layout needs
    fullest: int | None = None  # play only so many micro-batches, those with the most tokens
    updates: int = 1  # of each trained role, all on the same batch
    layouts: dict[str, LayoutSettings] = field(default_factory=dict)  # of the roles that have their own

    @property
    def size(self) -> int:
        return self.workers or lcm(self.parallel.replica_size, self.parallel.ep * self.parallel.pp)


@dataclass(frozen=True)
class Outcome:
    settings: WorkerSpec  # with the memory settings that the plan chose
    costs: dict[str, Cost]  # by phase
    planned: dict[str, int]  # the plan's bytes by phase, without its allowance for the runtime
    pinned: int  # bytes of host memory
    planned_host: int
    findings: dict[str, int]


class Rehearsal:
    """It patches torch for good, so it needs a process of its own. That can play several scenes."""

    def __init__(self) -> None:
        warnings.simplefilter("ignore")
        self.ledger = Ledger()
        pretend_gpu(self.ledger)
        self._others = OtherRanks(self.ledger)
        _count_grouped_kernels(self.ledger)
        vision.install(self.ledger)

    def play(self, scene: Scene) -> Outcome:
        from megatron.core import parallel_state

        from workers.memory.choice import choose
        from workers.memory.state import ByteCounter
        from workers.training.process_groups import join_groups

        ledger, size, spec = self.ledger, scene.size, _spec(scene)
        counter = ByteCounter(getattr(torch, spec.dtype_on(gpu=True)).itemsize)
        choice = choose(spec, size, CAPACITY, counter)
        with GPU:
            whole = AutoModelForCausalLM.from_config(scene.workload.config)
        shapes = _stored_shapes(whole)
        shapes |= scene.workload.synced_shapes() if isinstance(scene.workload, vision.Diagrams) else {}
        vision.forget_frozen_towers()
        vars(self._others).update(hidden_size=whole.config.hidden_size, shapes=shapes)
        engine = Engine(
            ledger, shapes, counter.whole(spec.roles["actor"], scene.engine_tp or scene.parallel.tp).weights
        )

        ledger.begin(CAPACITY - choice.estimate.phases["start"].runtime)
        join_groups(FakeStore(), scene.rank, size, choice.spec.parallel, 60)
        try:
            with ledger:
                self._step(choice.spec, engine, scene)
        finally:
            parallel_state.destroy_model_parallel()
            torch.distributed.destroy_process_group()
        planned = {name: sum(parts) - parts.runtime for name, parts in choice.estimate.phases.items()}
        return Outcome(
            choice.spec,
            dict(ledger.costs),
            planned,
            ledger.pinned,
            choice.estimate.host,
            dict(ledger.findings),
        )

    def _step(self, spec: WorkerSpec, engine: Any, scene: Scene) -> None:
        from workers.training.rank import TrainerRank
        from workers.weight_sync import load_engine

        ledger, workload, trainer = self.ledger, scene.workload, TrainerRank(spec, engine)
        batch, losses = _batch(workload)
        if scene.fullest:
            batch = _fullest(batch, spec.micro_tokens_on(gpu=True), scene.fullest)
        for name in spec.roles:
            with ledger.during(phase=f"forward {name}"):
                if name != "actor":  # with one update, training gives the actor's log-probs
                    trainer.forward(name, batch.bare(), 1.0)
        trained = [name for name, role in spec.roles.items() if role.optimizer]
        for name in trained * scene.updates:
            with ledger.during(phase=f"train {name}"):
                if isinstance(error := trainer.forward_backward(name, batch, losses[name], 1.0), Exception):
                    raise error
                trainer.optim_step(name, workload.lr)
        for name in trained:
            with ledger.during(phase=f"save {name}"), tempfile.TemporaryDirectory() as folder:
                trainer.begin_save(name, Path(folder))
                trainer.saves_are_done(patient=True)
        with ledger.during(phase="sync"):  # last, so that it meets whatever the step has left on the device
            load_engine(trainer, engine, version=0)


def _count_grouped_kernels(ledger: Ledger) -> None:
    """Triton cannot launch on the meta device."""
    from models.parallel import grouped_kernels

    def multiply(rows: Tensor, matrices: Tensor, ends: Tensor) -> Tensor:
        products = rows.new_empty(len(rows), matrices.shape[2])
        ledger.charge("triton", [rows, matrices, products], 2 * rows.numel() * matrices.shape[2])
        return products

    def add_outer_products(sums: Tensor, left: Tensor, right: Tensor, ends: Tensor) -> None:
        ledger.charge("triton", [sums, sums, left, right], 2 * left.numel() * right.shape[1])

    vars(grouped_kernels).update(multiply=multiply, add_outer_products=add_outer_products)


def _stored_shapes(model: Any) -> dict[str, tuple[int, ...]]:
    """transformers fuses a layer's experts, which files and the sync keep apart."""
    stored = model.state_dict()  # has a router's bias, but also both names of tied weights
    tensors = dict(model.named_parameters()) | {
        name: x for name, x in model.named_buffers() if name in stored
    }
    return {name: tuple(x.shape) for name, x in revert_weight_conversion(model, tensors).items()}


def _spec(scene: Scene) -> WorkerSpec:
    workload = scene.workload
    actor = Role("model.path", ".", Path(), workload.config, "language", AdamSettings())
    roles = {"actor": actor, "reference": replace(actor, optimizer=None)}
    if workload.algorithm == "ppo":
        roles["critic"] = replace(actor, head="value")
    if scene.reward_model:
        roles["reward"] = replace(actor, head="value", optimizer=None)
    roles = workload.reading(roles) if isinstance(workload, vision.Diagrams) else roles
    for name in scene.layouts.keys() & roles.keys():
        roles[name] = replace(roles[name], layout=scene.layouts[name])
    samples, context = (
        workload.prompts * workload.samples,
        workload.prompt_tokens[1] + workload.response_tokens,
    )
    rollout = RolloutSettings(tp=scene.engine_tp or scene.parallel.tp)
    return WorkerSpec(
        roles, scene.parallel, scene.dtype, None, rollout, context, samples, samples, scene.updates
    )


def _fullest(batch: Batch, budget: int, count: int) -> Batch:
    """The rows of the micro-batches that decide the peak."""

    def tokens(rows: list[int]) -> int:
        part = batch.select(rows)
        return len(part.prompt_ids) + len(part.response_ids)

    chosen = sorted(micro_batches(batch, budget), key=tokens)[-count:]
    return batch.select(sorted(row for rows in chosen for row in rows))


def _batch(workload: Workload) -> tuple[Batch, dict[str, Any]]:
    """A step's batch with the workload's lengths, and the product's own loss for each trained role."""
    from rlhf.algorithms.losses import PolicyLoss, ValueLoss, ppo
    from rlhf.config.algorithm import AlgorithmSettings

    draw, group = np.random.default_rng(0), np.arange(workload.prompts).repeat(workload.samples)
    prompts = draw.integers(*workload.prompt_tokens, workload.prompts, endpoint=True)
    responses = draw.geometric(1 / workload.stop_one_in, len(group)).clip(max=workload.response_tokens)
    batch = Batch.of([[0] * length for length in prompts], [[0] * length for length in responses], group)
    batch = batch.with_per_token(mask=torch.ones(len(batch.response_ids), dtype=torch.bool))
    batch = workload.batch() if isinstance(workload, Episodes) else batch
    batch = workload.illustrated(batch) if isinstance(workload, vision.Diagrams) else batch
    ones = torch.ones(len(batch.response_ids))
    columns = dict.fromkeys(("advantages", "sampler_logprobs", "ref_logprobs", "values", "returns"), ones)
    batch = batch.with_per_token(**columns).with_per_response(weight=torch.ones(len(group)))
    policy_loss = PolicyLoss(ppo, AlgorithmSettings(), workload.kl_coef, len(ones))
    return batch, {"actor": policy_loss, "critic": ValueLoss(0.2, len(ones))}
