"""The ragged batch: flat tensors with lengths, each prompt stored once."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from models.errors import UserError
from models.images import Image, ImageSpans, distinct_images, identities, spans_within, with_records
from workers.prefixes import common_length

type Ids = Sequence[int] | np.ndarray
type Columns = dict[str, Tensor]
type Loss = Callable[[Mapping[str, Tensor], "Batch"], tuple[Tensor, Columns]]
"""From a model's outputs for one micro-batch to a scalar and metrics.

Workers only add these up, over micro-batches and ranks, so any denominator belongs inside the loss.
A language model gives `logprobs` and `entropy` for each token; a value model gives `values` for each
token (the state before it) and `scores` for each response (the state after its last token).
Columns of ids ask for further log-probs: see `workers/training/top_k.py`.
"""


@dataclass(frozen=True, eq=False)
class Batch:
    """Episodes as flat tensors without padding, with each prompt once and with named columns.

    Say the prompt `1 2` has the responses `3 4` and `5`, and the prompt `6` has the response `7 8`:

        prompt_ids      1 2 6           prompt_lengths     2 1
        response_ids    3 4 5 7 8       response_lengths   2 1 2
        "advantages"    1 1 -1 0 0      group              0 0 1     each response's prompt
        (per_token)                     "reward"           1 0 1     (per_response)

    With the per-token column `after`, responses are trees, and `mask` marks the tokens that need outputs.
    `after` is the index, counted over prompt and response, of the token that each one follows, or -1.
    `routes`, for prompts' and responses' tokens alike, has the sampler's experts in each layer.

    An image's span counts from the start of its own prompt or response. It lies whole in one of the two,
    and in a tree on one unbranched run.
    """

    prompt_ids: Tensor  # (prompt tokens,)
    prompt_lengths: Tensor  # (prompts,)
    response_ids: Tensor  # (tokens,)
    response_lengths: Tensor  # (responses,)
    group: Tensor  # (responses,) the index of each response's prompt
    per_token: Columns = field(default_factory=dict)  # each (tokens,)
    per_response: Columns = field(default_factory=dict)  # each (responses, ...)
    unit: int = 1  # so many consecutive responses of one prompt are never separated; 2 for pairs
    per_prompt_token: Columns = field(default_factory=dict)  # each (prompt tokens, ...)
    # What else the controller knows of each response, or None for one that it has not sampled. It is empty
    # if there is nothing. It follows `select` and `concatenate`, and is never pickled or sent to a worker.
    episodes: tuple[Any, ...] = field(default=(), repr=False)
    # The spans of each prompt, and of each response. Both are empty if the batch has no image.
    prompt_images: tuple[ImageSpans, ...] = ()
    response_images: tuple[ImageSpans, ...] = ()

    @staticmethod
    def of(prompts: Sequence[Ids], responses: Sequence[Ids], group: Ids, unit: int = 1) -> "Batch":
        return Batch(*_flatten(prompts), *_flatten(responses), torch.as_tensor(group).long(), unit=unit)

    @staticmethod
    def sharing_prefixes(
        groups: Sequence[Sequence[list[int]]], unit: int = 1, images: Sequence[Sequence[ImageSpans]] = ()
    ) -> "Batch":
        """Whole sequences, with the start that each group has in common as its prompt.

        `images` has each sequence's spans, nested as `groups` is.
        """
        prompts, responses, indices, prompt_images, response_images = [], [], [], [], []
        for index, group in enumerate(groups):
            rows = list(zip(group, images[index] if images else [()] * len(group), strict=True))
            cut = common_length([(identities(ids, own).tolist() if own else ids)[:-1] for ids, own in rows])
            cut = next((x.start for x in rows[0][1] if x.start < cut < x.stop), cut)  # one that ends a row
            prompts.append(group[0][:cut])
            prompt_images.append(spans_within(rows[0][1], 0, cut))
            responses += [ids[cut:] for ids in group]
            response_images += [spans_within(own, cut) for _, own in rows]
            indices += [index] * len(group)
        return Batch.of(prompts, responses, indices, unit).with_images(prompt_images, response_images)

    @staticmethod
    def concatenate(batches: Sequence["Batch"]) -> "Batch":
        """Several batches as one, with the columns of the first. Their prompts stay apart."""
        first = batches[0]
        if len(batches) == 1:
            return first
        offsets = np.cumsum([0, *(len(batch.prompt_lengths) for batch in batches)])

        def joined(tables: list[Columns]) -> Columns:
            for index, table in enumerate(tables):
                if missing := sorted(tables[0].keys() - table.keys()):
                    raise UserError(
                        f"Batch.concatenate: batch {index} lacks the first one's {', '.join(missing)}"
                    )
            return {name: torch.cat([table[name] for table in tables]) for name in tables[0]}

        return Batch(
            torch.cat([batch.prompt_ids for batch in batches]),
            torch.cat([batch.prompt_lengths for batch in batches]),
            torch.cat([batch.response_ids for batch in batches]),
            torch.cat([batch.response_lengths for batch in batches]),
            torch.cat([batch.group + int(offsets[index]) for index, batch in enumerate(batches)]),
            joined([batch.per_token for batch in batches]),
            joined([batch.per_response for batch in batches]),
            first.unit,
            joined([batch.per_prompt_token for batch in batches]),
            tuple(each for batch in batches for each in batch.episodes or [None] * len(batch)),
        ).with_images(
            [own for batch in batches for own in batch.prompt_images or [()] * len(batch.prompt_lengths)],
            [own for batch in batches for own in batch.response_images or [()] * len(batch)],
        )

    def __len__(self) -> int:
        return len(self.response_lengths)

    def __getitem__(self, name: str) -> Tensor:
        return self.per_token[name] if name in self.per_token else self.per_response[name]

    def __contains__(self, name: str) -> bool:
        return name in self.per_token or name in self.per_response

    def with_per_token(self, **columns: Tensor) -> "Batch":
        return replace(self, per_token=self.per_token | _checked(columns, len(self.response_ids)))

    def with_per_response(self, **columns: Tensor) -> "Batch":
        return replace(self, per_response=self.per_response | _checked(columns, len(self)))

    def with_images(self, prompts: Sequence[ImageSpans], responses: Sequence[ImageSpans] = ()) -> "Batch":
        """The batch with these spans for each prompt and, if any has some, for each response."""
        if not (images := distinct_images([*prompts, *responses])):
            return replace(self, prompt_images=(), response_images=()) if self.prompt_images else self
        if len(prompts) != len(self.prompt_lengths) or len(responses) not in (0, len(self)):
            raise ValueError("a batch needs one tuple of spans for each prompt, and for each response")
        return replace(
            self,
            prompt_images=tuple(with_records(own, images) for own in prompts),
            response_images=tuple(with_records(own, images) for own in responses or [()] * len(self)),
        )

    @property
    def images(self) -> dict[str, Image]:
        """Each of its images once, by hash."""
        return distinct_images([*self.prompt_images, *self.response_images])

    def bare(self, *kept: str) -> "Batch":
        """The ids and images, with no columns but those on which a log-prob depends and any of `kept`."""
        names = ("routes", "kept_ids", *(("after", "mask") if "after" in self else ()), *kept)
        return replace(self, per_token={name: self[name] for name in names if name in self}, per_response={})

    def without_routes(self) -> "Batch":
        if "routes" not in self.per_prompt_token:
            return self
        per_token = {name: column for name, column in self.per_token.items() if name != "routes"}
        return replace(self, per_token=per_token, per_prompt_token={})

    def prompts(self) -> tuple[Tensor, ...]:
        return self.prompt_ids.split(self.prompt_lengths.tolist())

    def split(self, values: Tensor) -> tuple[Tensor, ...]:
        """Per-token values as one tensor for each response."""
        return values.split(self.response_lengths.tolist())

    def spread(self, values: Tensor) -> Tensor:
        """Per-response values repeated for each of the response's tokens."""
        return values.index_select(0, self._response_of_token)

    def sum_responses(self, values: Tensor) -> Tensor:
        """Per-token values added up for each response, differentiably."""
        return values.new_zeros(len(self)).index_add(0, self._response_of_token, values)

    @cached_property
    def _response_of_token(self) -> Tensor:
        # With the size given, a GPU need not report back to the host.
        return torch.repeat_interleave(self.response_lengths.int(), output_size=len(self.response_ids))

    def select(self, rows: Ids | Tensor) -> "Batch":
        """These responses in this order, with all their columns and only the prompts that they use.

        `rows` are indices, or a boolean for each response.
        """
        rows = torch.as_tensor(rows)
        rows = torch.arange(len(self))[rows] if rows.dtype == torch.bool else rows.long()
        prompts, group = self.group[rows].unique(return_inverse=True)
        if len(prompts) == len(self.prompt_lengths) and torch.equal(rows, torch.arange(len(self))):
            return self
        take, take_prompts = (
            _ragged_take(self.response_lengths, rows),
            _ragged_take(self.prompt_lengths, prompts),
        )
        return Batch(
            take_prompts(self.prompt_ids),
            self.prompt_lengths[prompts],
            take(self.response_ids),
            self.response_lengths[rows],
            group,
            {name: take(column) for name, column in self.per_token.items()},
            {name: column[rows] for name, column in self.per_response.items()},
            self.unit,
            {name: take_prompts(column) for name, column in self.per_prompt_token.items()},
            self.episodes and tuple(self.episodes[row] for row in rows.tolist()),
        ).with_images(
            self.prompt_images and [self.prompt_images[at] for at in prompts.tolist()],
            self.response_images and [self.response_images[row] for row in rows.tolist()],
        )

    def to(self, device: torch.device) -> "Batch":
        return Batch(*_convert(self._fields(), lambda tensor: tensor.to(device, non_blocking=True)))

    def __reduce__(self) -> tuple[Any, ...]:
        # Ray moves arrays as plain buffers, but sends tensors through torch.save.
        return _from_arrays, tuple(_convert(self._fields(), Tensor.numpy))

    def _fields(self) -> list[Any]:
        return [() if name == "episodes" else getattr(self, name) for name in self.__dataclass_fields__]


def _from_arrays(*fields: Any) -> Batch:
    # Ray's buffers are read-only and pin its object store, hence the copy.
    return Batch(*_convert(fields, lambda array: torch.from_numpy(array.copy())))


def _convert(fields: Sequence[Any], convert: Callable[[Any], Any]) -> list[Any]:
    def converted(value: Any) -> Any:
        if isinstance(value, dict):
            return {name: convert(column) for name, column in value.items()}
        return value if isinstance(value, int | tuple) else convert(value)

    return list(map(converted, fields))


def _flatten(rows: Sequence[Ids]) -> tuple[Tensor, Tensor]:
    flat = np.concatenate([np.asarray(row, dtype=np.int32) for row in (*rows, ())])
    return torch.from_numpy(flat), torch.tensor([len(row) for row in rows], dtype=torch.long)


def spans(lengths: Tensor, rows: Tensor) -> list[slice]:
    """Where these rows lie in a flat column, with neighbours joined. There is always one."""
    if not len(rows):
        return [slice(0, 0)]
    stops = lengths.numpy().cumsum()[rows.numpy()]
    starts = stops - lengths.numpy()[rows.numpy()]
    apart = starts[1:] != stops[:-1]
    return list(map(slice, starts[np.append(True, apart)].tolist(), stops[np.append(apart, True)].tolist()))


def _ragged_take(lengths: Tensor, rows: Tensor) -> Callable[[Tensor], Tensor]:
    own = spans(lengths, rows)

    def take(flat: Tensor) -> Tensor:
        array = flat.numpy()
        return torch.from_numpy(np.concatenate([array[span] for span in own]))

    return take


def _checked(columns: Columns, length: int) -> Columns:
    for name, column in columns.items():
        if len(column) != length:
            raise ValueError(f"column {name!r} has {len(column)} entries where the batch has {length}")
    return columns
