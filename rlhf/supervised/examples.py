"""The data set of SFT, a reward model or DPO, and its batches.

An example is a `Prompt` whose `ids` are the start that the row's sequences share, and whose `answer` is
their `Responses` or a `BranchedPair`.
"""

import tempfile
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any, Literal, NamedTuple

import torch

from models.errors import UserError, naming
from models.files.vocabulary import beyond_embedding
from models.images import ImageSpans, identities, spans_within
from rlhf.chat.renderer import Renderer, Tokens
from rlhf.config.supervised import SupervisedDataSettings
from rlhf.data.columns import Row
from rlhf.data.images import RowImages, rules_of
from rlhf.data.prompts import Prompt, Prompts
from rlhf.data.rendering import template_variables
from rlhf.data.rows import rows_with_folders
from rlhf.rewards.model import without_padding
from rlhf.roles.policy import Policy
from rlhf.supervised.rows import expected_columns, split_row
from workers.batch import Batch
from workers.prefixes import common_length


class Responses(NamedTuple):
    """The rest of each sequence: the chosen and then the rejected one, or those of one demonstration."""

    ids: list[list[int]]
    masks: list[list[bool]]  # empty for a reward model
    images: Sequence[ImageSpans] = ()  # in each of `ids`; empty if none has any


class BranchedPair(NamedTuple):
    """A pair of which a response needs several sequences, as the chat template rewrites its earlier turns."""

    ids: list[list[int]]
    masks: list[list[bool]]
    chosen: int  # how many of the sequences are the chosen response's
    images: Sequence[ImageSpans] = ()


def sequences_by_response(answer: Responses | BranchedPair) -> list[range]:
    """For each response in a batch, the indices of its sequences."""
    if isinstance(answer, BranchedPair):
        return [range(answer.chosen), range(answer.chosen, len(answer.ids))]
    return [range(index, index + 1) for index in range(len(answer.ids))]


class Examples(Prompts):
    turn_end_ids: set[int]  # the tokens at which the rows teach the model to stop

    @staticmethod
    def _fingerprinted(prompt: Prompt) -> list[Any]:
        *tokens, images = prompt.answer
        return [prompt.answer if images else tokens, prompt.columns]


def load_examples(
    settings: SupervisedDataSettings, split: Literal["train", "val"], policy: Policy, masked: bool
) -> Examples:
    """The tokenised rows of `data.train` or `data.val`.

    `masked` is for a language head, which must know the assistant's tokens; a reward model need not.
    """
    key, reader = f"data.{split}", _RowReader(settings, split, policy, masked)

    def each_example() -> Iterator[Prompt | None]:
        rows = rows_with_folders(getattr(settings, split), key, *expected_columns(settings))
        for where, row, folder in islice(rows, getattr(settings, f"max_{split}_rows")):
            with naming(f"{key}: {where}"):
                yield reader.example(row, where, folder)

    try:
        examples = Examples(each_example(), settings.shuffle)
    except OSError as error:
        raise UserError(f"{key}: no room for the rows in {tempfile.gettempdir()} (TMPDIR): {error}") from None
    if not len(examples):
        raise UserError(
            f"{key}: all {examples.dropped} rows are too long for data.max_tokens, which is {reader.limit}"
        )
    if split == "train" and settings.chat_template_kwargs and not examples.has_messages:
        raise UserError("data.chat_template_kwargs has no effect on text rows without data.as_chat=true")
    examples.turn_end_ids = reader.renderer.ends.ids
    return examples


class _RowReader:
    def __init__(self, settings: SupervisedDataSettings, split: str, policy: Policy, masked: bool) -> None:
        self._settings, self._masked, self._config = settings, masked, policy.config
        self._rules = rules_of(settings, policy.vision)
        self.renderer = Renderer(
            policy.tokenizer, settings.chat_template_kwargs, policy.started, processor=self._rules.processor
        )
        self._may_drop = split == "train" and settings.overlong != "error"
        self.limit = settings.max_tokens or policy.context
        if self.limit > policy.context:
            raise UserError(f"data.max_tokens is {self.limit}, but the model's context is {policy.context}")
        if split == "val" and settings.overlong == "drop":
            self.limit = policy.context  # a validation row is kept whole

    def example(self, row: Row, where: str, folder: Path) -> Prompt | None:
        """The row as an example, or `None` if it is too long and is dropped."""
        images = RowImages(row, folder, self._settings, self._rules)
        prompt, responses = split_row(row, self._settings, images)
        renderer = self.renderer
        variables = template_variables(row, prompt, self._settings, renderer.template)
        if self._masked:
            texts = [renderer.trained(prompt, response, variables) for response in responses]
        else:
            texts = [[renderer.scored(prompt, response, variables)] for response in responses]
        by_response = self._within_limit([renderer.encode(own, images.images) for own in texts])
        sequences = [each for own in by_response for each in own]
        if not sequences:
            return None
        for each in sequences:
            if reason := beyond_embedding(each.ids, self._config.vocab_size, renderer.tokenizer):
                raise UserError(f"the row {reason}")
        if not self._masked:
            sequences = [
                each._replace(ids=without_padding(each.ids, self._config.pad_token_id), mask=[])
                for each in sequences
            ]

        shared, rest = _split_off_shared_start(sequences)
        if not isinstance(prompt, str):
            is_branched = len(by_response) == 2 < len(sequences)
            answer = (
                BranchedPair(rest.ids, rest.masks, len(by_response[0]), rest.images) if is_branched else rest
            )
            spans, shown = spans_within(sequences[0].images, 0, len(shared)), tuple(images.images.values())
            return Prompt(
                shared, "", answer=answer, messages=prompt, where=where, images=spans, message_images=shown
            )
        # A response may change how the prompt's last word is tokenised, so all that differs is trained.
        masks = [[True] * len(mask) for mask in rest.masks]
        return Prompt(shared, "", answer=Responses(rest.ids, masks), where=where)

    def _within_limit(self, responses: list[list[Tokens]]) -> list[list[Tokens]]:
        """Each response's sequences as `data.overlong` leaves them: whole, truncated, or none at all."""
        length = max(len(each.ids) for own in responses for each in own)
        if length <= self.limit:
            return responses
        truncated = ([_truncated(each, self.limit) for each in own] for own in responses)
        useful = [[each for each in own if not each.mask or any(each.mask)] for own in truncated]
        ids = [list(map(_identities, own)) for own in useful]
        teaches = all(ids) and (len(ids) == 1 or ids[0] != ids[1])
        if teaches and self._settings.overlong == "truncate":
            return useful
        if self._may_drop:
            return []
        cure = "Shorten it, or set data.overlong=truncate" if teaches else "Shorten it: its prompt fills them"
        raise UserError(
            f"the row has {length} tokens, and data.max_tokens or the context allows {self.limit}. {cure}"
        )


def _truncated(tokens: Tokens, limit: int) -> Tokens:
    """Its start. An image that would be cut goes whole."""
    stop = next((span.start for span in tokens.images if span.start < limit < span.stop), limit)
    return Tokens(tokens.ids[:stop], tokens.mask[:stop], spans_within(tokens.images, 0, stop))


def _identities(tokens: Tokens) -> list[int]:
    return identities(tokens.ids, tokens.images).tolist() if tokens.images else tokens.ids


def _split_off_shared_start(sequences: list[Tokens]) -> tuple[list[int], Responses]:
    """The tokens before any is trained or differs, which are computed once, and the rest of each sequence."""
    masks = [each.mask for each in sequences if each.mask]
    first_trained = [mask.index(True) if any(mask) else 0 for mask in masks]
    start = min([common_length([_identities(each)[:-1] for each in sequences]), *first_trained])
    start = next((span.start for span in sequences[0].images if span.start < start < span.stop), start)
    if not all(each.ids for each in sequences) or (masks and not start):
        raise UserError("the prompt has no token of its own")
    rest = Responses([each.ids[start:] for each in sequences], [mask[start:] for mask in masks])
    images = [spans_within(each.images, start) for each in sequences]
    return sequences[0].ids[:start], rest._replace(images=images if any(images) else ())


def batch_of(examples: Sequence[Prompt], unit: int = 1) -> Batch:
    """The examples' responses in order, with `mask` if they have one. `unit` is 2 for pairs.

    A response of several sequences is a tree, with a branch from the prompt's end for each.
    """
    responses: list[list[int]] = []
    group, after, images = [], [], []
    for index, example in enumerate(examples):
        last_of_prompt = len(example.ids) - 1
        for own in sequences_by_response(example.answer):
            response: list[int] = []
            spans: ImageSpans = ()
            for at in own:
                ids, start = example.answer.ids[at], len(example.ids) + len(response)
                if example.answer.images:
                    spans += spans_within(example.answer.images[at], 0, to=len(response))
                after += [last_of_prompt, *range(start, start + len(ids) - 1)]
                response += ids
            responses.append(response)
            images.append(spans)
            group.append(index)
    batch = Batch.of([example.ids for example in examples], responses, group, unit)
    batch = batch.with_images([example.images for example in examples], images)
    if any(isinstance(example.answer, BranchedPair) for example in examples):
        batch = batch.with_per_token(after=torch.tensor(after, dtype=torch.int32))
    mask = [trained for example in examples for mask in example.answer.masks for trained in mask]
    return batch.with_per_token(mask=torch.tensor(mask)) if mask else batch
