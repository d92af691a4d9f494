"""The one description of sharding: which slices of which Hugging Face tensors a parameter holds.

Loading, export, re-sharding, checkpoints and the gradient norm all derive from it.
"""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from megatron.core import parallel_state
from torch import Tensor, nn

from models.files.tower import is_tower
from models.parallel.regions import is_in_layer
from models.parallel.spans import Span

type Spans = Sequence[tuple[str, Span]]  # a name may come several times, for a tensor that is stored fused


@dataclass(frozen=True)
class Piece:
    name: str  # the Hugging Face tensor
    shape: tuple[int, ...]  # its whole shape
    dim: int  # along which it is sliced, and along which a fused parameter stacks its pieces
    span: Span  # where the piece lies in that tensor
    offset: int  # where it begins in the parameter
    transposed: bool = False  # then all of the above is about the parameter's transpose

    def in_parameter(self, local: Tensor) -> Tensor:
        if not self.shape:
            return local
        return (local.T if self.transposed else local).narrow(self.dim, self.offset, len(self.span))

    @property
    def index(self) -> tuple[slice, ...]:
        """Selects the piece from the whole tensor."""
        return (*[slice(None)] * self.dim, slice(self.span.start, self.span.stop)) if self.shape else ()


def describe(parameter: Tensor, dim: int, spans: Spans, transposed: bool = False) -> None:
    """Record that the parameter stacks these spans of these tensors along its dimension `dim`."""
    sizes, dim = (parameter.shape[::-1], 1 - dim) if transposed else (parameter.shape, dim)
    pieces, offset = [], 0
    for name, span in spans:
        shape = (*sizes[:dim], span.whole, *sizes[dim + 1 :]) if sizes else ()
        pieces.append(Piece(name, shape, dim, span, offset, transposed))
        offset += len(span)
    vars(parameter)["pieces"] = pieces
    if shared := [piece for piece in pieces if piece.span.partial]:
        vars(parameter)["summing"] = parameter.register_hook(partial(_sum_over_copies, shared))


def constant(parameter: nn.Parameter) -> nn.Parameter:
    """Mark a stored tensor that no gradient changes, such as a buffer of transformers'.

    As a parameter it is loaded, synced and exported like any other, and with this mark checkpoints hold it.
    """
    vars(parameter)["is_constant"] = True
    parameter.requires_grad = False
    return parameter


def is_constant(parameter: Tensor) -> bool:
    return "is_constant" in vars(parameter)


def leave_unsummed(parameter: Tensor) -> list[Piece]:
    """From now on the caller sums the gradients of the parameter's copied pieces, which are returned."""
    if hook := vars(parameter).pop("summing", None):
        hook.remove()
    return [piece for piece in pieces_of(parameter) if piece.span.partial]


def pieces_of(parameter: Tensor) -> list[Piece]:
    return vars(parameter)["pieces"]


def holds_layer_matrices(parameter: Tensor) -> bool:
    """Whether it holds weights of the decoder layers, and no embedding, head, norm, bias or convolution."""
    return any(_is_matrix(x) and is_in_layer(x.name) and not is_tower(x.name) for x in pieces_of(parameter))


def _is_matrix(piece: Piece) -> bool:
    """Or a stack of experts' matrices. A model without a port also stacks vectors, such as their biases."""
    if re.search(r"(bias|norm|embed|A_log)\w*(\.weight)?$", piece.name):
        return False
    return len(piece.shape) == 2 or (len(piece.shape) == 3 and bool(re.search("expert|moe", piece.name)))


def block_of(whole: Tensor, origin: tuple[int, ...], shape: Sequence[int]) -> Tensor:
    return whole[tuple(slice(start, start + size) for start, size in zip(origin, shape, strict=True))]


def all_pieces(
    stages: Iterable[nn.Module], keep: Callable[[Tensor], bool] = lambda _: True
) -> Iterator[tuple[Piece, Tensor]]:
    """Each piece with a view of its current weights. `keep` chooses among the parameters."""
    for stage in stages:
        for parameter in filter(keep, stage.parameters()):
            for piece in pieces_of(parameter):
                yield piece, piece.in_parameter(parameter.detach())


def _sum_over_copies(pieces: list[Piece], gradient: Tensor) -> Tensor:
    """For a model that is used by itself: every backward pass gives each copy its whole gradient."""
    gradient = gradient.clone()
    for piece in pieces:
        whole = gradient.new_zeros(piece.shape, dtype=torch.float32)
        whole[piece.index] = piece.in_parameter(gradient)
        torch.distributed.all_reduce(whole, group=parallel_state.get_tensor_model_parallel_group())
        piece.in_parameter(gradient).copy_(whole[piece.index])
    return gradient
