"""One role's model on this rank, run through Megatron's schedules."""

import itertools
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core import parallel_state
from megatron.core.pipeline_parallel import get_forward_backward_func
from torch import Tensor, nn

from models.families import experts_of, state_tokens
from models.files.adapters import prefix_length
from models.llama.router import Router
from models.parallel.packing import Pack, pack
from models.parallel.stage import parallel_config
from models.registry import stage_class
from models.vision.features import frozen_tower
from workers import progress
from workers.balance import as_computed, micro_batches
from workers.batch import Batch, Columns, Loss
from workers.offload import Offload
from workers.settings import ParallelSettings
from workers.spec import Role
from workers.training.images import with_images
from workers.training.top_k import named, with_candidates
from workers.training.tower import Features, OwnTower

_FILLER = Batch.of([[0]], [[0]], [0])


class MegatronModel:
    def __init__(self, role: Role, layout: ParallelSettings, dtype: torch.dtype, micro_tokens: int) -> None:
        assert role.head != "classifier"
        self.layout, self.micro_tokens, self.experts = layout, micro_tokens, experts_of(role.config)
        self.config = parallel_config(role.config, dtype, layout.sequence)
        self.stages = [
            stage_class(role.config)(role.config, self.config, role.head, chunk, layout.recompute or False)
            for chunk in (range(layout.vpp) if layout.vpp > 1 else [None])
        ]
        for stage in self.stages:
            stage.load(role.local_folder(), trained=role.optimizer is not None)
            if role.adapter:
                stage.adapt(role.adapter)
        self._prefix, self._shares = prefix_length(role.adapter), self.stages[0].shares_prompts
        self._state_tokens = state_tokens(role.config)
        self.device = next(self.stages[0].parameters()).device
        self._vision, sees = role.vision, self.stages[0].pre_process and role.vision
        # The tower in the files serves every role that has none of its own, and this one without its adapter.
        self._frozen_tower = frozen_tower(sees, role.local_folder(), dtype) if sees else None
        self.tower = OwnTower(sees, role.local_folder(), dtype, layout) if sees and sees.trained else None
        self.routers = [each for stage in self.stages for each in stage.modules() if isinstance(each, Router)]
        self.chunks = self._wrap(role)
        if self.tower:  # the stage's DDP must not have it, but offloading, syncs and exports must
            self.stages[0].add_module("tower", self.tower.module)
        self.weights = Offload(
            (parameter for stage in self.stages for parameter in stage.parameters()),
            frozen=not role.optimizer,
        )

    def _wrap(self, role: Role) -> list[nn.Module]:
        """The stages as the schedules get them."""
        return [stage.requires_grad_(False) for stage in self.stages]

    @contextmanager
    def without_adapter(self) -> Iterator[None]:
        prefix, self._prefix = self._prefix, 0
        tower, self.tower = self.tower, None
        for stage in self.stages:
            stage.switch_adapter(False)
        try:
            yield
        finally:
            self._prefix, self.tower = prefix, tower
            for stage in self.stages:
                stage.switch_adapter(True)

    @torch.no_grad()
    def forward(self, batch: Batch, temperature: float, top_k: int = 0) -> Batch | None:
        """The batch with the outputs as columns, on the one rank of a replica that reports."""

        def keep(outputs: Mapping[str, Tensor], _: Batch) -> tuple[Tensor, Columns]:
            return torch.zeros((), device=self.device), dict(outputs)

        results = self._run(batch, keep, temperature, forward_only=True, top_k=top_k)
        if not results:
            return None
        parts = []
        for _, part, outputs in results:
            scores = {"scores": outputs.pop("scores").cpu()} if "scores" in outputs else {}
            per_token = {name: column.cpu() for name, column in outputs.items()}
            parts.append(replace(part, per_token=per_token, per_response=scores, per_prompt_token={}))
        order = torch.tensor([row for rows, _, _ in results for row in rows])
        return Batch.concatenate(parts).select(order.argsort())

    def _run(
        self, batch: Batch, loss: Loss, temperature: float, forward_only: bool, top_k: int = 0
    ) -> list[tuple[list[int], Batch, Columns]]:
        """On the rank that reports: each micro-batch's rows, itself, and its loss's second result."""
        layout = self.layout
        # An interleaved schedule runs whole rounds, and megatron-core 0.21 deadlocks if there is only one.
        round_size, fewest = (layout.pp, 2 * layout.pp) if layout.vpp > 1 else (1, 1)
        computed = as_computed(batch, self._prefix, self._shares, self._state_tokens)
        plan = micro_batches(computed, self.micro_tokens, aim=max(layout.pp, fewest))
        parts = [batch.select(rows) for rows in plan]
        # A rank without work still joins the gradient reduction, and still serves its experts.
        count = max(
            fewest, self._most_of_any_replica(len(parts)) if self.experts and layout.ep > 1 else len(parts)
        )
        # All go to the device beforehand, so that no micro-batch waits for the host.
        inputs = [self._inputs(part, loss, top_k) for part in parts]
        packed, filler, _ = self._inputs(_FILLER, weightless)
        fillers = count + -count % round_size - len(parts)
        inputs += [(replace(packed, is_filler=True), filler, weightless)] * fillers

        features = self._features(batch, [packed for packed, _, _ in inputs], forward_only)
        begun = itertools.count()

        def step(remaining: Iterator[tuple[Pack, Batch, Loss]], model: nn.Module) -> tuple[Any, Callable]:
            packed, part, loss = next(remaining)
            progress.share = next(begun) / (len(inputs) * len(self.chunks))
            if features and packed.image_rows is not None and model is self.chunks[0]:
                packed = replace(packed, features=features.of(packed.portions))

            def finish(outputs: Columns) -> tuple[Tensor, int, Columns]:
                value, results = loss(named(outputs, part), part)
                return value, 0, {name: result.detach() for name, result in results.items()}

            return model(packed, temperature), finish

        results = get_forward_backward_func()(
            forward_step_func=step,
            data_iterator=[iter(inputs) for _ in self.chunks],
            model=self.chunks,
            num_microbatches=len(inputs),
            seq_length=1,  # unread: shapes travel with the tensors
            micro_batch_size=1,
            forward_only=forward_only,
        )
        if self.tower and features and not forward_only:
            self.tower.backward(features)
        progress.share = 0
        # megatron-core 0.21 would keep this workspace, and with it the whole segment that it is cut from.
        parallel_state.get_global_memory_buffer().buffer.clear()
        if parallel_state.get_tensor_model_parallel_rank() or parallel_state.get_context_parallel_rank():
            return []
        return list(zip(plan, parts, results, strict=False))  # fillers come last

    def _features(self, batch: Batch, packs: list[Pack], forward_only: bool) -> Features | None:
        """On the first stage, with each image encoded once."""
        if not (self._vision and self._frozen_tower):
            return None
        empty = torch.empty(0, self._vision.width, dtype=self.config.params_dtype, device=self.device)
        if self.tower:
            return Features(self.tower.encode(batch.images.values()), empty, trained=not forward_only)
        needed = dict.fromkeys(image for packed in packs for image, _ in packed.portions)
        return Features({image: self._frozen_tower(image) for image in needed}, empty)

    def _most_of_any_replica(self, count: int) -> int:
        most = torch.tensor(count, device=self.device)
        torch.distributed.all_reduce(
            most, torch.distributed.ReduceOp.MAX, parallel_state.get_data_parallel_group()
        )
        return max(count, int(most))

    def _inputs(self, part: Batch, loss: Loss, top_k: int = 0) -> tuple[Pack, Batch, Loss]:
        prompts = [F.pad(prompt, (self._prefix, 0)) for prompt in part.prompts()]  # room for a soft prompt
        afters = part.split(part["after"] + self._prefix) if "after" in part else None
        wanted = None
        if afters and "mask" in part:  # with every response's last token, so that the heads have work
            wanted = part["mask"].bool().index_fill(0, part.response_lengths.cumsum(0) - 1, True)
        routes = None
        if "routes" in part.per_prompt_token:
            routes = (
                part.per_prompt_token["routes"].split(part.prompt_lengths.tolist()),
                part.split(part["routes"]),
            )
        responses, group = part.split(part.response_ids), part.group.tolist()
        packed = pack(prompts, responses, group, None, afters, wanted, self._shares, routes)
        packed = with_candidates(packed, part, top_k)
        if part.prompt_images:
            assert self._vision
            packed = with_images(
                packed, part, self._vision.processor, self._prefix, self.config.sequence_parallel
            )
        return packed.to(self.device), part.without_routes().to(self.device), loss


def weightless(outputs: Mapping[str, Tensor], _: Batch) -> tuple[Tensor, Columns]:
    return next(iter(outputs.values())).sum() * 0, {}
