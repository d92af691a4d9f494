"""A micro-batch as one row of tokens: `prompt, response 1, ..., response n`, group after group."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace

import numpy as np
import torch
from megatron.core import parallel_state, tensor_parallel
from torch import Tensor


@dataclass(frozen=True)
class Pack:
    """Under context parallelism `ids`, `positions` and `rows` are this rank's part."""

    ids: Tensor  # (tokens / cp,)
    positions: Tensor  # (tokens / cp,)
    query_lengths: list[int]  # of each segment: a prompt, a response, both together, or the padding
    key_lengths: list[int]  # the same, plus the prompt for a response that shares it
    cu_seqlens_q: Tensor
    cu_seqlens_k: Tensor
    key_index: Tensor | None  # lays a shared prompt's keys in front of each response's
    # The heads read one hidden state before each response token, then one at each response's end.
    rows: Tensor  # where in `ids` those lie that this rank holds
    slots: Tensor  # which of them they are
    targets: Tensor  # the response tokens that the first rows predict
    response_tokens: int
    responses: int

    def to(self, device: torch.device) -> "Pack":
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        moved = {name: x.to(device, non_blocking=True) for name, x in values.items() if isinstance(x, Tensor)}
        return replace(self, **moved)  # type: ignore[arg-type]

    def collect(self, outputs: Tensor, total: int) -> Tensor:
        """Outputs for the first rows of each context-parallel rank, differentiably on all of them."""
        group = parallel_state.get_context_parallel_group()
        if group.size() == 1:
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
) -> Pack:
    """Pack host tensors. Outputs will come in the order of `responses`, however those are grouped.

    Behind an empty prompt, the output for a response's first token has no meaning.
    """
    members = defaultdict(list)
    for response, prompt in enumerate(group):
        members[prompt].append(response)

    ids: list[Tensor] = []
    positions: list[np.ndarray] = []
    segments: list[tuple[int, np.ndarray]] = []  # how many queries, and which keys
    places = {}  # response -> the row before each token, then the row of the last
    size = 0

    def append(tokens: Tensor, first_position: int) -> np.ndarray:
        nonlocal size
        ids.append(tokens)
        positions.append(np.arange(first_position, first_position + len(tokens)))
        size += len(tokens)
        return np.arange(size - len(tokens), size)

    for prompt, siblings in members.items():
        prefix = append(prompts[prompt], 0)
        shared = len(siblings) > 1 and len(prefix) > 0
        if shared:
            segments.append((len(prefix), prefix))
        for response in siblings:
            own = append(responses[response], len(prefix))
            if response_positions is not None:
                positions[-1] = response_positions[response].numpy()
            keys = np.concatenate([prefix, own])
            segments.append((len(own) if shared else len(keys), keys))
            places[response] = np.concatenate([prefix[-1:] if len(prefix) else own[:1], own])

    context = parallel_state.get_context_parallel_group()
    if padding := -size % (parallel_state.get_tensor_model_parallel_world_size() * context.size()):
        segments.append((padding, append(ids[0].new_zeros(padding), 0)))

    ordered = [places[response] for response in range(len(responses))]
    rows = torch.from_numpy(np.concatenate([*(row[:-1] for row in ordered), [row[-1] for row in ordered]]))
    start, stop = (size // context.size() * (context.rank() + edge) for edge in (0, 1))
    slots, targets = torch.arange(len(rows)), torch.cat(list(responses)).long()
    response_tokens = len(targets)
    if context.size() > 1:
        slots = slots[(rows >= start) & (rows < stop)]
        rows, targets = rows[slots] - start, targets[slots[slots < response_tokens]]
    query_lengths, key_lengths = [count for count, _ in segments], [len(keys) for _, keys in segments]
    key_index = torch.from_numpy(np.concatenate([keys for _, keys in segments]))
    return Pack(
        ids=torch.cat(ids)[start:stop].long(),
        positions=torch.from_numpy(np.concatenate(positions)[start:stop]),
        query_lengths=query_lengths,
        key_lengths=key_lengths,
        cu_seqlens_q=torch.tensor([0, *query_lengths]).cumsum(0, dtype=torch.int32),
        cu_seqlens_k=torch.tensor([0, *key_lengths]).cumsum(0, dtype=torch.int32),
        key_index=key_index if len(key_index) > size else None,
        rows=rows,
        slots=slots,
        targets=targets,
        response_tokens=response_tokens,
        responses=len(responses),
    )
