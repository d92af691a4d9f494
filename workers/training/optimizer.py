"""Megatron's distributed optimizer, with its state seen as blocks of Hugging Face tensors."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain
from math import isfinite, prod
from typing import Any, NamedTuple

import torch
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from torch import Tensor

from models.parallel.shards import Piece, holds_layer_matrices, pieces_of
from workers.offload import Offload
from workers.settings import AdamSettings, ParallelSettings
from workers.training.copied_gradients import CopiedGradients
from workers.training.muon import Orthogonaliser

_STATE = {"adamw": ("exp_avg", "exp_avg_sq"), "muon": ("momentum",)}  # each as large as the weights


class Block(NamedTuple):
    piece: Piece
    origin: tuple[int, ...]  # in the whole Hugging Face tensor
    values: Tensor  # a view


class _Run(NamedTuple):
    start: int  # in the flattened parameter
    master: Any
    state: dict[str, Tensor]  # its optimizer's


class Optimizer:
    def __init__(
        self,
        chunks: list[Any],
        settings: AdamSettings,
        layout: ParallelSettings,
        constants: Sequence[tuple[str, Block]] = (),
    ) -> None:
        """`constants` are blocks of weights that a checkpoint holds too, although they are not trained."""
        self._chunks, self._settings, self._layout = chunks, settings, layout
        self._device = next(chunks[0].parameters()).device
        dtype = chunks[0].config.params_dtype
        config = OptimizerConfig(
            lr=0.0, bf16=dtype == torch.bfloat16, params_dtype=dtype, use_distributed_optimizer=True
        )
        # One for the experts, if there are any, and one for all else.
        self._sharded = get_megatron_optimizer(config, chunks).chained_optimizers
        self.updates = 0

        # This rank updates a flat run of each of these parameters, in a float32 master copy.
        self._runs: dict[Tensor, _Run] = {}
        state: list[Tensor] = []
        for sharded in self._sharded:
            groups = sharded.optimizer.param_groups
            masters = {
                x: groups[group]["params"][at]
                for x, (group, at) in sharded.model_param_group_index_map.items()
            }
            adam = self._replace_adam(sharded, {masters[x] for x in masters if not self._takes_muon(x)})
            for parameter, master in masters.items():
                kind = "muon" if self._takes_muon(parameter) else "adamw"
                moments = {name: torch.zeros_like(master) for name in _STATE[kind]}
                own = {"step": master.new_zeros(()), **moments}
                if kind == "adamw":
                    adam.state[master] = own
                start = sharded._get_model_param_range_map(parameter)["param"].start
                self._runs[parameter] = _Run(start, master, own)
                # In float32 the master is a view of the weights themselves.
                state += moments.values() if parameter.dtype == torch.float32 else [master, *moments.values()]
        self.state = Offload(state)
        self.host_copy = lambda view: self.state.host_copy(view).float()
        self._copied = CopiedGradients(chunks, layout.bucket_bytes)
        if settings.optimizer == "muon":
            trained = [x for chunk in chunks for x in chunk.parameters() if x.requires_grad]
            self._orthogonaliser = Orthogonaliser([*filter(self._takes_muon, trained)], layout.bucket_bytes)
        # What a checkpoint holds, each block under the kind of state and its tensor's name.
        self.state_blocks = [
            (f"{kind}.{block.piece.name}", block)
            for kind in ("weights", *chain(*_STATE.values()))
            for block in self.blocks(kind)
        ] + list(constants)
        # The keys of the blocks that are views of the weights.
        self.in_weights = {
            f"weights.{piece.name}" for x in self._runs if x.dtype == torch.float32 for piece in pieces_of(x)
        } | {key for key, _ in constants}
        # The next step's gradients are the sum of those in Megatron's buffers and those that are parked.
        self._buffers_count = False
        self._parked: list[Tensor] = []  # in host memory, one for each run
        self.before_change: Callable[[], None] = lambda: None  # set by whoever is still reading those
        self._rest()

    @property
    def masters(self) -> dict[Tensor, Tensor]:
        """For each parameter, the flat run of it that this rank updates, in float32."""
        return {parameter: run.master for parameter, run in self._runs.items()}

    def _takes_muon(self, parameter: Tensor) -> bool:
        return self._settings.optimizer == "muon" and holds_layer_matrices(parameter)

    def _replace_adam(self, sharded: Any, masters: set[Tensor]) -> torch.optim.AdamW:
        """Megatron picks its Adam by what is installed. Torch's fused one behaves alike everywhere."""
        settings = self._settings
        groups = [
            {
                "params": [each for each in group["params"] if each in masters],
                "weight_decay": settings.weight_decay * group["wd_mult"],
            }
            for group in sharded.optimizer.param_groups
        ]
        betas = (settings.adam_beta1, settings.adam_beta2)
        sharded.optimizer = torch.optim.AdamW(groups, betas=betas, eps=settings.adam_eps, fused=True)
        sharded._defer_param_sync = True  # or each of the two would gather all weights
        return sharded.optimizer

    def prepare_backward(self) -> None:
        """Give a backward pass empty buffers, and keep the gradients of earlier passes for the step.

        Megatron ends each pass by summing the buffers over replicas, and tied embeddings over stages.
        It would count an earlier pass's gradients several times if they stayed there.
        """
        self.park_gradients()
        for chunk in self._chunks:
            chunk.restore_grad_buffers(synchronize=False)
            chunk.zero_grad_buffer()
        self._buffers_count = True

    def park_gradients(self) -> None:
        """Move this rank's share of any gradients that wait for a step to host memory."""
        if self._buffers_count:
            self._add_parked()
            self._parked = [gradient.to("cpu", copy=True) for gradient in self._own_gradients()]
            self._free_buffers()

    def discard_gradients(self) -> None:
        self._parked = []
        self._free_buffers()

    def _add_parked(self) -> None:
        for parked, gradient in zip(self._parked, self._own_gradients(), strict=False):
            gradient += parked.to(self._device)
        self._parked = []

    def _own_gradients(self) -> Iterator[Tensor]:
        """The views of the buffers that hold this rank's share, after the sum over the replicas."""
        for parameter, run in self._runs.items():
            yield vars(parameter)["main_grad"].view(-1).narrow(0, run.start, run.master.numel())

    def _free_buffers(self) -> None:
        self._buffers_count = False
        # On a CPU, getting the pages back would cost time.
        if self._layout.offloads_optimizer or torch.cuda.is_available():
            for chunk in self._chunks:
                chunk.offload_grad_buffers(empty_cache=False)

    @torch.no_grad()
    def step(self, lr: float) -> float:
        """Clip and apply the gradients, unless their norm, which is returned, is not finite."""
        with self.summed_gradients():
            norm = self._gradient_norm()
            if not isfinite(norm):
                return norm
            if norm > self._settings.max_grad_norm and self._runs:
                gradients = [run.master.grad for run in self._runs.values()]
                torch._foreach_mul_(gradients, self._settings.max_grad_norm / (norm + 1e-6))
            if self._settings.optimizer == "muon":
                self._muon_step(lr)
            for sharded in self._sharded:
                for group in sharded.optimizer.param_groups:
                    group["lr"] = lr
                sharded.step_with_ready_grads()
            self._gather_weights()
            self.updates += 1
            return norm

    @contextmanager
    def summed_gradients(self) -> Iterator[None]:
        """Within the block, each master weight has its whole gradient. After it there is none."""
        if not self._buffers_count:
            self.prepare_backward()
        self._add_parked()
        with self.resident():
            for sharded in self._sharded:
                sharded.prepare_grads()
            self._copied.sum(self.blocks("gradient"))
            yield

    def _muon_step(self, lr: float) -> None:
        """Each gradient is overwritten, by Nesterov's direction and then by the update."""
        settings = self._settings
        runs = {parameter: run for parameter, run in self._runs.items() if "momentum" in run.state}
        for _, master, state in runs.values():
            state["momentum"].lerp_(master.grad, 1 - settings.muon_momentum)
            master.grad.lerp_(state["momentum"], settings.muon_momentum)
        self._orthogonaliser.replace(self.blocks("gradient"))
        for _, master, _ in runs.values():
            master.mul_(1 - lr * settings.weight_decay).sub_(master.grad, alpha=lr)

    def _gradient_norm(self) -> float:
        """Megatron's own counts whole parameters or none of them, so it would count copied KV heads twice."""
        total = torch.zeros((), dtype=torch.float64, device=self._device)
        for block in self.blocks("gradient"):
            if block.piece.span.owner:
                total += torch.linalg.vector_norm(block.values, dim=-1).double().square().sum()
        torch.distributed.all_reduce(total)
        return float(total.sqrt())

    def blocks(self, kind: str) -> Iterator[Block]:
        """This rank's share of the `weights`, the `gradient` or one of the moments."""
        for parameter, (start, master, state) in self._runs.items():
            if (flat := {"weights": master, "gradient": master.grad, **state}.get(kind)) is None:
                continue
            for first, rectangle in _rectangles(flat.detach(), start, parameter.shape):
                for piece in pieces_of(parameter):
                    origin, values = (first[::-1], rectangle.T) if piece.transposed else (first, rectangle)
                    dim = piece.dim
                    low = max(origin[dim], piece.offset)
                    high = min(origin[dim] + values.shape[dim], piece.offset + len(piece.span))
                    if low < high:
                        corner = (*origin[:dim], piece.span.start + low - piece.offset, *origin[dim + 1 :])
                        yield Block(piece, corner, values.narrow(dim, low - origin[dim], high - low))

    def adopt(self, updates: int) -> None:
        """Go on from blocks that were overwritten with the state after so many updates."""
        self.updates = updates
        for run in self._runs.values():
            run.state["step"].fill_(updates)
        for sharded in self._sharded:
            sharded._copy_main_params_to_model_params()
        self._gather_weights()

    def _gather_weights(self) -> None:
        for chunk in self._chunks:
            chunk.start_param_sync(force_sync=True)

    @contextmanager
    def resident(self) -> Iterator[None]:
        """The state is on the device, and may be changed."""
        self.before_change()
        self.state.to_device()
        try:
            yield
        finally:
            self._rest()

    def _rest(self) -> None:
        """Drop the gradients, which belong to the weights as they were, and offload the state if asked to."""
        self.discard_gradients()
        if self._layout.offloads_optimizer and not self._layout.keep_optimizer:
            self.state.to_host()


def _rectangles(flat: Tensor, start: int, shape: Sequence[int]) -> Iterator[tuple[tuple[int, ...], Tensor]]:
    """A flat run through a tensor is the end of one row, some whole rows, and the start of another."""
    width = prod(shape[1:])
    while left := len(flat):
        row, column = divmod(start, width)
        if column == 0 and left >= width:
            size = left - left % width
            yield (row, *[0] * len(shape[1:])), flat[:size].view(-1, *shape[1:])
        else:
            size = min(width - column, left)
            for origin, values in _rectangles(flat[:size], column, shape[1:]):
                yield (row, *origin), values[None]
        start, flat = start + size, flat[size:]
