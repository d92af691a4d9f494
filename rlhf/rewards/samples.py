"""From a response's token ids to the texts that rewards are given."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from rlhf.data.prompts import Prompt
from rlhf.rewards.contracts import Sample

_CONTEXT_TOKENS = 8


def decode_samples(prompts: Sequence[Prompt], responses: list[list[int]], tokenizer: Any) -> list[Sample]:
    """A sample for each response. `prompts` has one entry for each of them."""
    texts = _decode(tokenizer, responses, special=False)
    return [
        Sample(prompt, ids, text, partial(_continuation, tokenizer, prompt, ids))
        for prompt, ids, text in zip(prompts, responses, texts, strict=True)
    ]


def as_written(sample: Sample, text: str) -> Sample:
    """The sample with a text that was written and not sampled, which a tokenizer might not give back."""
    return sample if text == sample.text else replace(sample, text=text, continuation=lambda special: text)


def _continuation(tokenizer: Any, prompt: Prompt, ids: list[int], special: bool) -> str:
    """The text that the response adds to its prompt.

    Decoded alone, a response loses the space before its first word under SentencePiece.
    """
    end_of_prompt = prompt.ids[-_CONTEXT_TOKENS:]
    before, whole = _decode(tokenizer, [end_of_prompt, end_of_prompt + ids], special)
    return whole[len(before) :] if whole.startswith(before) else _decode(tokenizer, [ids], special)[0]


def _decode(tokenizer: Any, sequences: list[list[int]], special: bool) -> list[str]:
    if tokenizer.is_fast:  # transformers 5.17's batch_decode checks the type of every id in Python
        return tokenizer.backend_tokenizer.decode_batch(sequences, skip_special_tokens=not special)
    decode = partial(tokenizer.decode, clean_up_tokenization_spaces=False)
    return [decode(ids, skip_special_tokens=not special) for ids in sequences]
