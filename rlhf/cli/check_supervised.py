"""`rlhf check sft`, `rm` and `dpo`: what those commands check first, and which tokens they would train."""

from itertools import groupby
from typing import Any

import numpy as np

from rlhf import console
from rlhf.config.supervised import SupervisedConfig
from rlhf.data.prompts import Prompt, Prompts
from rlhf.runs.folder import RunFolder
from rlhf.runs.tracking import require_clients
from rlhf.supervised.examples import sequences_by_response
from rlhf.supervised.methods import SupervisedJob, callbacks_of
from workers.layout import check_layout, count_workers

_SHOWN_CHARACTERS = 1000  # of one trained or untrained stretch


def check(config: SupervisedConfig) -> None:
    """Needs no Ray, weights or GPU."""
    job = SupervisedJob.of(config, weights=False)
    check_layout(job.spec, config.cluster.workers or count_workers(job.spec, config.cluster))
    callbacks_of(config)
    RunFolder(config.run)
    require_clients(config.run)

    for key, examples in ("data.train", job.prompts), ("data.val", job.val_prompts):
        if examples:
            console.say(f"{key}: {_counts(examples)}")
    tokenizer, first = job.policy.tokenizer, job.prompts[0]
    _show_example(first, job.unit == 2, tokenizer)
    if first.answer.masks:
        stops = ", ".join(tokenizer.convert_ids_to_tokens(list(job.policy.stop_ids)))
        console.say(f"\nThe exported model stops at: {stops}")
    epochs = job.steps * config.batch.prompts / len(job.prompts)
    console.say(
        f"\nA step is one update on {config.batch.prompts} rows. The run has {job.steps:,} step(s), "
        f"{epochs:.2f} epochs of the data.\n\nNothing is wrong with the settings."
    )


def _counts(examples: Prompts) -> str:
    longest, total, trained = np.zeros(len(examples), int), 0, 0
    for index, example in enumerate(examples):
        lengths = [len(ids) for ids in example.answer.ids]
        longest[index] = len(example.ids) + max(lengths)
        total += len(example.ids) + sum(lengths)
        trained += sum(map(sum, example.answer.masks))
    dropped = f", and {examples.dropped:,} more that are too long and left out" if examples.dropped else ""
    share = f", of which {trained:,} are trained" if trained else ""
    median = np.percentile(longest, 50, method="higher")
    return (
        f"{len(examples):,} rows{dropped}. {total:,} tokens{share}. "
        f"Tokens in a sequence: shortest {longest.min()}, median {median}, longest {longest.max()}."
    )


def _show_example(example: Prompt, is_pair: bool, tokenizer: Any) -> None:
    sequences, masks = example.answer.ids, example.answer.masks
    marked = "Trained tokens are" if masks else "The score is read at the token"
    console.say(f"\n{example.where}, as the model reads it. {marked} between ⟦ and ⟧.", "bold")
    # A demonstration's sequences are responses of their own in a batch, but one response to a reader.
    responses = sequences_by_response(example.answer) if is_pair else [range(len(sequences))]
    for name, own in zip(("chosen", "rejected"), responses, strict=False):
        if is_pair:
            console.say(f"{name}:", "bold")
        for number, index in enumerate(own, 1):
            if len(own) > 1:
                console.say(f"sequence {number} of {len(own)}, as the template rewrites turns:", "bold")
            ids = sequences[index]
            mask = masks[index] if masks else [False] * (len(ids) - 1) + [True]
            console.say(_bracketed(example.ids + ids, [False] * len(example.ids) + mask, tokenizer))


def _bracketed(ids: list[int], mask: list[bool], tokenizer: Any) -> str:
    pieces, stop, shown = [], 0, 0
    for trained, stretch in groupby(mask):
        stop += len(list(stretch))
        # Decoded alone, a stretch would lose the space before its first word.
        text = tokenizer.decode(ids[:stop], clean_up_tokenization_spaces=False)
        piece, shown = text[shown:], len(text)
        if len(piece) > _SHOWN_CHARACTERS:
            piece = f"{piece[: _SHOWN_CHARACTERS // 2]} ... {piece[-_SHOWN_CHARACTERS // 2 :]}"
        pieces.append(f"⟦{piece}⟧" if trained else piece)
    return "".join(pieces)
