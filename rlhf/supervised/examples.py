"""The data set of SFT, a reward model or DPO, and its batches.

An example is a `Prompt` whose `ids` are the start that the row's sequences share, and whose `answer` lists
its responses: that of a demonstration, or the chosen and then the rejected one.
"""

from collections.abc import Sequence
from typing import Any

import torch

from models.errors import UserError
from models.files.vocabulary import beyond_embedding
from models.images import ImageSpans, identities, spans_within
from rlhf.chat.renderer import Tokens
from rlhf.config.supervised import SupervisedDataSettings
from rlhf.data.columns import Row
from rlhf.data.images import RowImages, rules_of
from rlhf.data.prompts import NewPrompt, Prompt, Prompts, Split, parsed_rows
from rlhf.data.rendering import template_variables
from rlhf.rewards.model import without_padding
from rlhf.roles.policy import Policy
from rlhf.supervised.rows import expected_columns, split_row
from workers.batch import Batch
from workers.prefixes import common_length

type Response = list[Tokens]  # one sequence, or several if the chat template rewrites earlier turns


def sequences_of(responses: list[Response]) -> list[Tokens]:
    return [each for response in responses for each in response]


class Examples(Prompts):
    turn_end_ids: set[int]  # the tokens at which the rows teach the model to stop

    @staticmethod
    def _fingerprinted(prompt: Prompt) -> list[Any]:
        ids, masks, images = zip(*sequences_of(prompt.answer), strict=True)
        answer: list[Any] = [ids, [mask for mask in masks if mask]]
        if len(prompt.answer) == 2 < len(ids):  # a pair's ids alone do not say which are the chosen ones
            answer.append(len(prompt.answer[0]))
        return [[*answer, images] if any(images) else answer, prompt.columns]


def load_examples(settings: SupervisedDataSettings, split: Split, policy: Policy, masked: bool) -> Examples:
    """The tokenised rows of `data.train` or `data.val`.

    `masked` is for a language head, which must know the assistant's tokens; a reward model need not.
    """
    reader, rules = _RowReader(settings, split, policy, masked), rules_of(settings, policy.vision)
    rows = parsed_rows(reader.example, settings, split, expected_columns(settings), rules)
    examples = Examples.of(rows, settings, split, f"data.max_tokens, which is {reader.limit}")
    examples.turn_end_ids = reader.renderer.ends.ids
    return examples


class _RowReader:
    def __init__(self, settings: SupervisedDataSettings, split: str, policy: Policy, masked: bool) -> None:
        self._settings, self._masked, self._config = settings, masked, policy.config
        self.renderer = policy.renderer(settings.chat_template_kwargs)
        self._may_drop = split == "train" and settings.overlong != "error"
        self.limit = settings.max_tokens or policy.context
        if self.limit > policy.context:
            raise UserError(f"data.max_tokens is {self.limit}, but the model's context is {policy.context}")
        if split == "val" and settings.overlong == "drop":
            self.limit = policy.context  # a validation row is kept whole

    def example(self, row: Row, images: RowImages, new: NewPrompt) -> Prompt | None:
        """The row as an example, or `None` if it is too long and is dropped."""
        prompt, contents = split_row(row, self._settings, images)
        renderer = self.renderer
        variables = template_variables(row, prompt, self._settings, renderer.template)
        if self._masked:
            texts = [renderer.trained(prompt, each, variables) for each in contents]
        else:
            texts = [[renderer.scored(prompt, each, variables)] for each in contents]
        responses = self._within_limit([renderer.encode(own, images.images) for own in texts])
        if not responses:
            return None
        for each in sequences_of(responses):
            if reason := beyond_embedding(each.ids, self._config.vocab_size, renderer.tokenizer):
                raise UserError(f"the row {reason}")
        if not self._masked:
            pad = self._config.pad_token_id
            responses = [[each._replace(ids=without_padding(each.ids, pad))] for (each,) in responses]

        start = _shared_length(sequences_of(responses))
        ids, _, spans = _part(responses[0][0], 0, start)
        rests = [[_part(each, start, len(each.ids)) for each in own] for own in responses]
        if not isinstance(prompt, str):
            shown = tuple(images.images.values())
            return new(ids, "", answer=rests, messages=prompt, images=spans, message_images=shown)
        # A response may change how the prompt's last word is tokenised, so all that differs is trained.
        rests = [[each._replace(mask=[True] * len(each.mask))] for (each,) in rests]
        return new(ids, "", answer=rests)

    def _within_limit(self, responses: list[Response]) -> list[Response]:
        """Each response's sequences as `data.overlong` leaves them: whole, truncated, or none at all."""
        length = max(len(each.ids) for each in sequences_of(responses))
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


def _part(tokens: Tokens, start: int, stop: int) -> Tokens:
    return Tokens(tokens.ids[start:stop], tokens.mask[start:stop], spans_within(tokens.images, start, stop))


def _truncated(tokens: Tokens, limit: int) -> Tokens:
    """Its start. An image that would be cut goes whole."""
    stop = next((span.start for span in tokens.images if span.start < limit < span.stop), limit)
    return _part(tokens, 0, stop)


def _identities(tokens: Tokens) -> list[int]:
    return identities(tokens.ids, tokens.images).tolist() if tokens.images else tokens.ids


def _shared_length(sequences: list[Tokens]) -> int:
    """How many tokens come before any is trained or differs. They are computed once."""
    masks = [each.mask for each in sequences if each.mask]
    first_trained = [mask.index(True) if any(mask) else 0 for mask in masks]
    start = min([common_length([_identities(each)[:-1] for each in sequences]), *first_trained])
    start = next((span.start for span in sequences[0].images if span.start < start < span.stop), start)
    if not all(each.ids for each in sequences) or (masks and not start):
        raise UserError("the prompt has no token of its own")
    return start


def batch_of(examples: Sequence[Prompt]) -> Batch:
    """The examples' responses in order, with `mask` if they have one.

    A demonstration's sequences are responses of their own. In a pair, a response of several sequences is a
    tree, with a branch from the prompt's end for each.
    """
    responses: list[list[int]] = []
    group, after, images, mask = [], [], [], []
    unit, is_branched = len(examples[0].answer), False
    for index, example in enumerate(examples):
        last_of_prompt = len(example.ids) - 1
        for own in example.answer if unit == 2 else [[each] for each in example.answer[0]]:
            response: list[int] = []
            spans: ImageSpans = ()
            for each in own:
                start = len(example.ids) + len(response)
                spans += spans_within(each.images, 0, to=len(response))
                after += [last_of_prompt, *range(start, start + len(each.ids) - 1)]
                response += each.ids
                mask += each.mask
            responses.append(response)
            images.append(spans)
            group.append(index)
            is_branched |= len(own) > 1
    batch = Batch.of([example.ids for example in examples], responses, group, unit)
    batch = batch.with_images([example.images for example in examples], images)
    if is_branched:
        batch = batch.with_per_token(after=torch.tensor(after, dtype=torch.int32))
    return batch.with_per_token(mask=torch.tensor(mask)) if mask else batch
