"""Grouped matmuls in Triton, which read where each expert's rows end on the GPU.

All widths are compiled in, and the number of rows is not, so a model compiles each kernel once.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

# By the bytes of a number. With either, two programs fit a multiprocessor of an A100 or an L40S.
_TILES: dict[int, dict[str, int]] = {
    2: {"TILE": 128, "STEP": 32, "num_warps": 4, "num_stages": 4},
    4: {"TILE": 64, "STEP": 32, "num_warps": 4, "num_stages": 3},
}


def multiply(rows: Tensor, matrices: Tensor, ends: Tensor) -> Tensor:
    """Each of the `rows` (rows, inputs) times its expert's of the `matrices` (experts, inputs, outputs)."""
    (experts, inputs, outputs), tiles = matrices.shape, _TILES[rows.itemsize]
    products = rows.new_empty(len(rows), outputs)
    # Each expert's last tile may be partly empty, so this is an upper bound.
    grid = ((len(rows) // tiles["TILE"] + experts) * triton.cdiv(outputs, tiles["TILE"]),)
    sizes = experts, triton.next_power_of_2(experts), inputs, outputs
    _multiply[grid](rows.contiguous(), matrices, ends, products, *sizes, *matrices.stride(), **tiles)
    return products


def add_outer_products(sums: Tensor, left: Tensor, right: Tensor, ends: Tensor) -> None:
    """sums[expert] += left[its rows].T @ right[its rows]. `sums` is contiguous, and may be float32."""
    (experts, height, width), tiles = sums.shape, _TILES[left.itemsize]
    grid = (triton.cdiv(height, tiles["TILE"]) * triton.cdiv(width, tiles["TILE"]), experts)
    _add_outer_products[grid](sums, left.contiguous(), right.contiguous(), ends, height, width, **tiles)


@triton.jit
def _tile_place(tiles_down: tl.tensor, tiles_across: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Consecutive programs fill a band that is eight tiles high, so that they share their inputs in L2."""
    program = tl.program_id(0)
    return tl.swizzle2d(program // tiles_across, program % tiles_across, tiles_down, tiles_across, 8)


@triton.jit
def _multiply(
    rows: tl.tensor,
    matrices: tl.tensor,
    ends: tl.tensor,
    products: tl.tensor,
    EXPERTS: tl.constexpr,
    EXPERTS_PADDED: tl.constexpr,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    EXPERT_STRIDE: tl.constexpr,
    INPUT_STRIDE: tl.constexpr,
    OUTPUT_STRIDE: tl.constexpr,
    TILE: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    tiles_across = tl.cdiv(OUTPUTS, TILE)
    down, across = _tile_place(tl.num_programs(0) // tiles_across, tiles_across)

    # No tile spans two experts. This one's expert is the number of those whose tiles all lie above it.
    every = tl.arange(0, EXPERTS_PADDED)
    stops = tl.load(ends + every, every < EXPERTS, other=0)
    starts = tl.load(ends + every - 1, (every > 0) & (every < EXPERTS), other=0)
    tiles = tl.cdiv(stops - starts, TILE)
    above = tl.cumsum(tiles, 0) <= down
    expert = tl.sum(above.to(tl.int32))
    if expert >= EXPERTS:
        return
    first = tl.sum(tl.where(every == expert, starts, 0)) + (down - tl.sum(tl.where(above, tiles, 0))) * TILE

    row = (first + tl.arange(0, TILE))[:, None]
    column = (across * TILE + tl.arange(0, TILE))[None, :]
    inner = tl.arange(0, STEP)
    is_row, is_column = row < tl.load(ends + expert), column < OUTPUTS
    left = rows + row.to(tl.int64) * INPUTS + inner[None, :]
    right = (
        matrices
        + expert.to(tl.int64) * EXPERT_STRIDE
        + inner[:, None] * INPUT_STRIDE
        + column * OUTPUT_STRIDE
    )
    total = tl.zeros((TILE, TILE), tl.float32)
    for done in range(0, INPUTS, STEP):
        is_input = done + inner < INPUTS
        left_tile = tl.load(left, is_row & is_input[None, :], other=0)
        right_tile = tl.load(right, is_input[:, None] & is_column, other=0)
        total = tl.dot(left_tile, right_tile, total, input_precision="ieee")
        left += STEP
        right += STEP * INPUT_STRIDE
    tl.store(products + row.to(tl.int64) * OUTPUTS + column, total, is_row & is_column)


@triton.jit
def _add_outer_products(
    sums: tl.tensor,
    left: tl.tensor,
    right: tl.tensor,
    ends: tl.tensor,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    down, across = _tile_place(tl.cdiv(HEIGHT, TILE), tl.cdiv(WIDTH, TILE))
    expert = tl.program_id(1)
    start, stop = tl.load(ends + expert - 1, expert > 0, other=0), tl.load(ends + expert)

    line = (down * TILE + tl.arange(0, TILE))[:, None]
    column = (across * TILE + tl.arange(0, TILE))[None, :]
    row = tl.arange(0, STEP)
    left += start.to(tl.int64) * HEIGHT
    right += start.to(tl.int64) * WIDTH
    places = sums + expert.to(tl.int64) * HEIGHT * WIDTH + (line * WIDTH + column)
    inside = (line < HEIGHT) & (column < WIDTH)
    total = tl.load(places, inside).to(tl.float32)  # adding it at the end would take twice the registers
    for first in range(start, stop, STEP):
        is_row = row < stop - first
        left_tile = tl.load(left + (row[None, :] * HEIGHT + line), is_row[None, :] & (line < HEIGHT), other=0)
        right_tile = tl.load(
            right + (row[:, None] * WIDTH + column), is_row[:, None] & (column < WIDTH), other=0
        )
        total = tl.dot(left_tile, right_tile, total, input_precision="ieee")
        left += STEP * HEIGHT
        right += STEP * WIDTH
    tl.store(places, total, inside)


class GroupedMatmul(torch.autograd.Function):
    """Applied to rows, weights (experts, outputs, inputs), the experts' ends, and a `main_grad` or None.

    With one, the weights' gradient is added to it, and autograd gets none.
    """

    @staticmethod
    def forward(ctx: Any, rows: Tensor, weights: Tensor, ends: Tensor, main_grad: Tensor | None) -> Tensor:
        ctx.save_for_backward(rows if ctx.needs_input_grad[1] else None, weights, ends)
        ctx.main_grad = main_grad
        return multiply(rows, weights.mT, ends)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None, None, None]:
        (rows, weights, ends), of_weights = ctx.saved_tensors, None
        if ctx.main_grad is not None:
            add_outer_products(ctx.main_grad.view(weights.shape), gradient, rows, ends)
        elif ctx.needs_input_grad[1]:
            of_weights = weights.new_zeros(weights.shape)
            add_outer_products(of_weights, gradient, rows, ends)
        return multiply(gradient, weights, ends) if ctx.needs_input_grad[0] else None, of_weights, None, None
