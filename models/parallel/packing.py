"""A micro-batch as one row of tokens: `prompt, response 1, ..., response n`, group after group.

A response may be a tree of tokens. Each unbranched run of it is one attention segment, whose keys are its
ancestors and itself.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace

import numpy as np
import torch
import torch.nn.functional as F
from megatron.core import parallel_state, tensor_parallel
from torch import Tensor

from models.images import Image
from models.parallel.segments import Segments
from models.trees import runs_of

type Portion = tuple[Image, slice]  # some rows of an image's features


@dataclass(frozen=True)
class Pack:
    """One micro-batch, as the model reads it. Say the prompt `1 2` has the responses `3 4` and `5`:

        row          0 1 2 3 4
        ids          1 2 3 4 5
        positions    0 1 2 3 2
        counts       2 2 1 1 1     how many responses a row belongs to
        segments     the rows 0 1, then 2 3, which follow row 1, then 4, which follows row 1 too
        rows         1 2 1 3 4     the three that predict the `targets`, then each response's last
        targets      3 4 5

    Under context parallelism `ids`, `positions`, `counts` and `rows` are this rank's part.
    """

    ids: Tensor  # (tokens / cp,)
    positions: Tensor  # (tokens / cp,)
    counts: Tensor  # (tokens / cp,), 0 for the padding
    segments: Segments  # each a prompt, a run of a response, both together, or the padding
    # The heads read one hidden state before each response token, then one at each response's end.
    rows: Tensor  # where in `ids` those lie that this rank holds
    slots: Tensor  # which of them they are
    targets: Tensor  # the response tokens that the first rows predict
    response_tokens: int
    responses: int
    routes: Tensor | None = None  # (tokens / cp, layers, chosen): experts to use in place of the routers' own
    candidates: Tensor | None = None  # (targets, k): further tokens whose log-probs the head gives
    top_k: int = 0  # the head also gives so many of its own likeliest tokens
    mrope_positions: Tensor | None = None  # (tokens / cp, 3), with images in a family that has them
    image_rows: Tensor | None = None  # those of the first stage's hidden states that take features
    portions: Sequence[Portion] = ()  # which features these are, in their order
    features: Tensor | None = None  # (image rows, levels x hidden), only while the first stage has the pack
    is_filler: bool = False  # it only keeps this rank in step with others

    @property
    def scored_ids(self) -> Tensor:
        """(targets, 1 + k): each target, and its candidates."""
        targets = self.targets[:, None]
        return targets if self.candidates is None else torch.cat([targets, self.candidates], 1)

    def to(self, device: torch.device) -> "Pack":
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        moved = {name: x.to(device, non_blocking=True) for name, x in values.items() if isinstance(x, Tensor)}
        return replace(self, **moved)  # type: ignore[arg-type]

    def collect(self, outputs: Tensor, total: int) -> Tensor:
        """From outputs for the first rows to all of them, on each context-parallel rank, differentiably.

        Those that were not wanted are 0.
        """
        group = parallel_state.get_context_parallel_group()
        if group.size() == 1 and len(outputs) == total:
            return outputs
        spread = outputs.new_zeros(total, *outputs.shape[1:]).index_copy(
            0, self.slots[: len(outputs)], outputs
        )
        return tensor_parallel.reduce_from_tensor_model_parallel_region(spread, group)


def pack(
    prompts: Sequence[Tensor],
    responses: Sequence[Tensor],
    group: Sequence[int],
    response_positions: Sequence[Tensor] | None = None,
    afters: Sequence[Tensor] | None = None,
    wanted: Tensor | None = None,
    shares: bool = True,
    routes: tuple[Sequence[Tensor], Sequence[Tensor]] | None = None,
) -> Pack:
    """Pack host tensors. Outputs will come in the order of `responses`, however those are grouped.

    `afters` makes the responses trees, as in `runs_of`. The heads skip the tokens that are not `wanted`.
    Unless the model `shares` keys between segments, each run gets a copy of its ancestors.
    `routes` has the experts of each prompt's tokens and of each response's, in a model that shares keys.
    The output for a token that follows none has no meaning.
    """
    ids: list[np.ndarray] = []
    positions: list[np.ndarray] = []
    counts: list[np.ndarray] = []
    segments: list[tuple[int, int]] = []  # how many rows, and the row that the first follows
    places = {}  # response -> the row before each token, then the row of the last
    size = 0

    def append(tokens: np.ndarray, first_position: int, count: int = 1) -> np.ndarray:
        nonlocal size
        ids.append(tokens)
        positions.append(np.arange(first_position, first_position + len(tokens)))
        counts.append(np.full(len(tokens), count))
        size += len(tokens)
        return np.arange(size - len(tokens), size)

    for prompt, siblings in _members(group).items():
        prompt_ids = prompts[prompt].numpy()
        prefix = append(prompt_ids if shares else prompt_ids[:0], 0, len(siblings))
        unattended = len(prefix)  # the prompt's rows, until they are in a segment
        for response in siblings:
            tokens = np.concatenate([prompt_ids, responses[response].numpy()])
            row_of = np.concatenate([prefix, np.empty(len(tokens) - len(prefix), prefix.dtype)])
            after = None if afters is None else afters[response].numpy()
            before = []
            for ancestors, own in runs_of(len(prompt_ids), len(responses[response]), after):
                if unattended and (len(siblings) > 1 or len(ancestors) < unattended):
                    segments.append((unattended, -1))
                    unattended = 0
                above = row_of[ancestors] if shares else append(tokens[ancestors], 0)
                row_of[own] = own_rows = append(tokens[own], len(above))
                path = np.concatenate([above, own_rows])
                starts_at_root = unattended or not shares or not len(above)
                segments.append((len(path), -1) if starts_at_root else (len(own), int(above[-1])))
                unattended = 0
                before.append(np.concatenate([above[-1:] if len(above) else own_rows[:1], own_rows])[:-1])
            if response_positions is not None:
                positions[-1] = response_positions[response].numpy()
            places[response] = np.concatenate([*before, path[-1:]])

    context = parallel_state.get_context_parallel_group()
    if padding := -size % (parallel_state.get_tensor_model_parallel_world_size() * context.size()):
        append(np.zeros(padding, ids[0].dtype), 0, 0)
        segments.append((padding, -1))

    ordered = [places[response] for response in range(len(responses))]
    rows = torch.from_numpy(np.concatenate([*(row[:-1] for row in ordered), [row[-1] for row in ordered]]))
    start, stop = (size // context.size() * (context.rank() + edge) for edge in (0, 1))
    slots, targets = torch.arange(len(rows)), torch.cat(list(responses)).long()
    response_tokens = len(targets)
    if context.size() > 1 or wanted is not None:
        kept = (rows >= start) & (rows < stop)
        if wanted is not None:
            kept[:response_tokens] &= wanted
        slots = slots[kept]
        rows, targets = rows[slots] - start, targets[slots[slots < response_tokens]]
    segments = [(length, parent) for length, parent in segments if length]
    own_routes = None
    if routes:
        own_routes = F.pad(torch.cat(in_pack_order(*routes, group)), (0, 0, 0, 0, 0, padding))[start:stop]
    return Pack(
        ids=torch.from_numpy(np.concatenate(ids)[start:stop]).long(),
        positions=torch.from_numpy(np.concatenate(positions)[start:stop]),
        counts=torch.from_numpy(np.concatenate(counts)[start:stop]),
        segments=Segments([length for length, _ in segments], [parent for _, parent in segments]),
        rows=rows,
        slots=slots,
        targets=targets,
        response_tokens=response_tokens,
        responses=len(responses),
        routes=own_routes,
    )


def in_pack_order[Item](
    prompts: Sequence[Item], responses: Sequence[Item], group: Sequence[int]
) -> list[Item]:
    """Something of each prompt and each response, as they lie in the pack of a model that shares keys."""
    members = _members(group).items()
    return [each for prompt, own in members for each in (prompts[prompt], *(responses[at] for at in own))]


def _members(group: Sequence[int]) -> dict[int, list[int]]:
    members = defaultdict(list)
    for response, prompt in enumerate(group):
        members[prompt].append(response)
    return members
