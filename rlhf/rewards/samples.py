"""From a response's token ids to the texts that rewards are given."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from rlhf.chat.decoding import continuation, decode
from rlhf.data.prompts import Prompt
from rlhf.rewards.contracts import Sample


def decode_samples(prompts: Sequence[Prompt], responses: list[list[int]], tokenizer: Any) -> list[Sample]:
    """A sample for each response. `prompts` has one entry for each of them."""
    texts = decode(tokenizer, responses, special=False)
    return [
        Sample(prompt, ids, text, partial(continuation, tokenizer, prompt.ids, ids))
        for prompt, ids, text in zip(prompts, responses, texts, strict=True)
    ]


def as_written(sample: Sample, text: str) -> Sample:
    """The sample with a text that was written and not sampled, which a tokenizer might not give back."""
    return sample if text == sample.text else replace(sample, text=text, continuation=lambda special: text)
