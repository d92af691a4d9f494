"""A stage's data set, and its batches. An example is a `Prompt` whose `answer` holds its responses."""

import tempfile
from collections.abc import Iterator, Sequence
from typing import Literal

import torch

from models.errors import UserError
from rlhf.config.supervised import SupervisedDataSettings
from rlhf.data.columns import Row
from rlhf.data.prompts import Prompt, Prompts
from rlhf.data.rendering import check_template_variables
from rlhf.data.rows import read_rows
from rlhf.rewards.model import without_padding
from rlhf.roles.policy import Policy
from rlhf.supervised.rows import common_length, response_columns, split_row
from rlhf.supervised.tokens import masked_ids, scored_ids
from workers.batch import Batch


def load_examples(
    settings: SupervisedDataSettings, split: Literal["train", "val"], policy: Policy, masked: bool
) -> Prompts:
    """`masked` is for a language head, which must know the assistant's tokens; a reward model need not."""
    key, context = f"data.{split}", policy.context
    limit = settings.max_tokens or context
    if limit > context:
        raise UserError(f"data.max_tokens is {limit}, but the model's context is {context}")
    check_template_variables(settings, policy.tokenizer)
    allowed = context if split == "val" and settings.overlong == "drop" else limit

    def examples() -> Iterator[Prompt | None]:
        column = next(iter(response_columns({}, settings).values()))
        for where, row in read_rows(getattr(settings, split), key, column):
            try:
                yield _example(row, settings, policy, masked, allowed, may_drop=split == "train")
            except UserError as error:
                raise UserError(f"{key}: {where}: {error}") from None

    try:
        rows = Prompts(examples(), settings.shuffle)
    except OSError as error:
        raise UserError(f"{key}: no room for the rows in {tempfile.gettempdir()} (TMPDIR): {error}") from None
    if not len(rows):
        raise UserError(f"{key}: all {rows.dropped} rows are too long for data.max_tokens, which is {limit}")
    if split == "train" and settings.chat_template_kwargs and not rows.has_messages:
        raise UserError("data.chat_template_kwargs has no effect on text rows without data.as_chat=true")
    return rows


def _example(
    row: Row, settings: SupervisedDataSettings, policy: Policy, masked: bool, limit: int, may_drop: bool
) -> Prompt | None:
    prompt, responses = split_row(row, settings)
    masks: Sequence[list[bool]] = []
    if masked:
        tokenised = [masked_ids(prompt, each, settings, policy.tokenizer) for each in responses]
        sequences, masks = [ids for ids, _ in tokenised], [mask for _, mask in tokenised]
    else:
        sequences = [scored_ids(prompt, each, settings, policy.tokenizer) for each in responses]

    if (length := max(map(len, sequences))) > limit:
        sequences, masks = [ids[:limit] for ids in sequences], [mask[:limit] for mask in masks]
        teaches = all(map(any, masks)) and sequences[:1] != sequences[1:]
        if settings.overlong != "truncate" or not teaches:
            if may_drop and settings.overlong != "error":
                return None
            cure = "Shorten it" + (
                ", or set data.overlong=truncate" if teaches else ": its prompt fills them"
            )
            raise UserError(
                f"the row has {length} tokens, and data.max_tokens or the context allows {limit}. {cure}"
            )
    if not masked:
        sequences = [without_padding(ids, policy.config.pad_token_id) for ids in sequences]

    # No token before `start` is learnt or differs between the two, so those are computed once.
    common = common_length([ids[:-1] for ids in sequences])
    start = min([common, *(mask.index(True) for mask in masks)])
    if not all(sequences) or (masked and not start):
        raise UserError("the prompt has no token of its own")
    if isinstance(prompt, str):  # a response may change how the prompt's last word is tokenised
        masks = [[True] * len(mask) for mask in masks]
    answer = [ids[start:] for ids in sequences], [mask[start:] for mask in masks]
    return Prompt(
        sequences[0][:start], "", answer=answer, messages=None if isinstance(prompt, str) else prompt
    )


def batch_of(examples: Sequence[Prompt]) -> Batch:
    """Each example's responses in a row, the chosen one first, with `mask` if they have one."""
    unit = len(examples[0].answer[0])
    responses = [ids for example in examples for ids in example.answer[0]]
    group = [index // unit for index in range(len(responses))]
    batch = Batch.of([example.ids for example in examples], responses, group, unit)
    mask = [learnt for example in examples for each in example.answer[1] for learnt in each]
    return batch.with_per_token(mask=torch.tensor(mask)) if mask else batch
