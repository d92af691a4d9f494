"""From a prompt and a response to token ids, and to which of them are trained."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from models.errors import UserError
from rlhf.chat.messages import Content
from rlhf.chat.template import ChatTemplate, Variables
from rlhf.chat.turn_ends import TurnEnds
from rlhf.chat.turns import Transcript, joined, transcripts_of
from rlhf.data.prompts import encode
from rlhf.data.rendering import tokenisable


@dataclass(frozen=True)
class Tokens:
    ids: list[int]
    mask: list[bool] | None  # which are trained; a reward model has no need of it

    def cut(self, limit: int) -> "Tokens":
        return Tokens(self.ids[:limit], self.mask and self.mask[:limit])


def scored_tokens(prompt: Content, response: Content, variables: Variables, template: ChatTemplate) -> Tokens:
    """What `reward.model` is given for this response. Plain text reaches it without an end token."""
    if isinstance(prompt, str):
        text = f"{prompt}{response}"
    else:
        text = template.render(joined(prompt, response), variables)
    return Tokens(encode([tokenisable(text)], [isinstance(prompt, str)], template.tokenizer)[0], None)


def trained_tokens(
    prompt: Content, response: Content, variables: Variables, template: ChatTemplate, ends: TurnEnds
) -> list[Tokens]:
    """The sequences that teach a language model this response: one, or several for some conversations."""
    tokenizer = template.tokenizer
    if not isinstance(prompt, str):
        transcripts = transcripts_of(prompt, response, variables, template, ends)
        return [Tokens(*_ids_and_mask(each, tokenizer, special=False)) for each in transcripts]

    if tokenizer.eos_token_id is None:
        raise UserError("a text response must end in EOS, and the tokenizer of model.path has none")
    text = f"{prompt}{response}"
    has_start = tokenizer.bos_token and text.startswith(tokenizer.bos_token)  # the rule of `encode`
    ids, mask = _ids_and_mask(Transcript(text, [(len(prompt), len(text))]), tokenizer, special=not has_start)
    last = len(ids) - (ids[-1:] == [tokenizer.eos_token_id])
    ids, mask = [*ids[:last], tokenizer.eos_token_id], [*mask[:last], True]
    if not prompt:
        mask[0] = False  # nothing comes before it to predict it from
    return [Tokens(ids, mask)]


def _ids_and_mask(transcript: Transcript, tokenizer: Any, special: bool) -> tuple[list[int], list[bool]]:
    """The text is tokenised as a whole, and a token is trained if any of its characters is."""
    output = tokenizer(
        tokenisable(transcript.text), add_special_tokens=special, return_offsets_mapping=True, verbose=False
    )
    if "offset_mapping" not in output:
        raise UserError(
            "the tokenizer of model.path cannot place its tokens in a text; it needs tokenizer.json"
        )
    starts, stops = np.reshape(output["offset_mapping"], (-1, 2)).T
    overlaps = [(stops > start) & (starts < stop) for start, stop in transcript.trained]
    return output["input_ids"], np.any(overlaps, axis=0).tolist()
