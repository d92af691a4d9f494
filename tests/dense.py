"""Attention over random trees, and the same with a dense mask in float64: the other side of its tests."""

import random

import torch

from models.parallel.segments import Segments


def random_forest(seed, count=12, longest=20):
    """Segments that start a tree, go on from the row before, or branch off anywhere."""
    draw, lengths, parents = random.Random(seed), [], []
    for _ in range(count):
        rows = sum(lengths)
        parents.append(draw.choice([-1, rows - 1, rows - 1, *(draw.randrange(-1, rows) for _ in range(4))]))
        lengths.append(draw.choice([1, 2, draw.randint(1, longest), draw.randint(1, longest)]))
    return Segments(lengths, parents)


def with_images(segments):
    """Each segment gets two blocks whose rows see each other, with no row between them."""
    edges = [
        (start, start + length // 3, start + length - 1)
        for start, length in zip(segments.starts, segments.lengths, strict=True)
    ]
    blocks = [block for start, middle, stop in edges for block in (range(start, middle), range(middle, stop))]
    return Segments(segments.lengths, segments.parents, blocks)


def paths(segments):
    """For each row, its ancestors and itself."""
    found = []
    for length, parent in zip(segments.lengths, segments.parents, strict=True):
        for step in range(length):
            above = found[-1] if step else found[parent] if parent >= 0 else []
            found.append([*above, len(found)])
    return found


def attention(inputs, segments, scale, window):
    query, key, value = (each.double() for each in inputs)
    seen = torch.zeros(len(query), len(key), dtype=torch.bool)
    for row, path in enumerate(paths(segments)):
        seen[row, path[-window:] if window else path] = True
    for block in segments.blocks:
        for row in block:
            seen[row, row : block.stop] = True
    key, value = (each.repeat_interleave(query.shape[1] // key.shape[1], 1) for each in (key, value))
    scores = torch.einsum("qhd,khd->hqk", query, key) * (scale or key.shape[2] ** -0.5)
    return torch.einsum("hqk,khd->qhd", scores.masked_fill(~seen, -torch.inf).softmax(2), value)


def output_and_gradients(attend, segments, heads, widths, window, dtype, device="cpu", scale=None):
    """On seeded inputs. `heads` are those of queries and keys, and `widths` those of keys and values."""
    generator, shapes = torch.Generator().manual_seed(0), [(0, 0), (1, 0), (1, 1), (0, 1)]
    *inputs, grad = (
        torch.randn(segments.rows, heads[count], widths[width], generator=generator).to(device, dtype)
        for count, width in shapes
    )
    output = attend([each.requires_grad_() for each in inputs], segments, scale, window)
    results = output.detach(), *torch.autograd.grad(output, inputs, grad.to(output.dtype))
    return [each.double().cpu() for each in results]


def relative_errors(ours, theirs):
    return [float((own - other).norm() / other.norm()) for own, other in zip(ours, theirs, strict=True)]
