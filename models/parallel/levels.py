"""The order in which a recurrence takes a pack's trees, so that it runs over each row once.

Segments are cut into pieces wherever another branches off. A level holds the pieces with equally many
pieces above them, so each of those starts from a state that the level before has left.
"""

from collections import defaultdict
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from models.kernels.varlen import Lengths
from models.parallel.segments import Segments


class Level(NamedTuple):
    lengths: Lengths  # of its pieces, the shortest first
    parents: Tensor  # which piece of the level before each one follows


class Plan(NamedTuple):
    levels: list[Level]
    recent: Tensor  # (rows, reach), level by level: a row's nearest ancestors or -1, and last itself
    places: Tensor  # where each row of the pack is in that order


def plan_levels(segments: Segments, reach: int, device: torch.device) -> Plan:
    follows = np.arange(-1, segments.rows)
    follows[segments.starts] = segments.parents
    follows[-1] = -1  # so that -1 follows -1

    edges = sorted({*segments.starts, *(parent + 1 for parent in segments.parents), segments.rows})
    depths, pieces = {-1: -1}, defaultdict(list)  # a piece goes by its last row
    for start, stop in pairwise(edges):
        depths[stop - 1] = depth = depths[follows[start]] + 1
        pieces[depth].append(range(start, stop))

    levels, order, numbers = [], [], {-1: -1}
    for own in pieces.values():
        own.sort(key=len)
        numbers |= {piece[-1]: number for number, piece in enumerate(own)}
        parents = torch.tensor([numbers[follows[piece.start]] for piece in own])
        levels.append(Level(Lengths.of(list(map(len, own)), device), parents.to(device, non_blocking=True)))
        order += [np.arange(piece.start, piece.stop) for piece in own]

    recent = [np.concatenate(order)]
    while len(recent) < reach:
        recent.insert(0, follows[recent[0]])
    indices = np.stack(recent, 1), recent[-1].argsort()
    return Plan(levels, *(torch.from_numpy(each).to(device, non_blocking=True) for each in indices))
