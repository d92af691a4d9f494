"""From a prompt and a response to token ids, and to which of them the assistant wrote."""

from typing import Any

import numpy as np

from models.errors import UserError
from rlhf.config.supervised import SupervisedDataSettings
from rlhf.data.prompts import encode
from rlhf.data.rendering import Messages, rendered
from rlhf.supervised.rows import Content


def scored_ids(prompt: Content, response: Any, settings: SupervisedDataSettings, tokenizer: Any) -> list[int]:
    """What `reward.model` is given for this response. Plain text reaches it without an end token."""
    plain = isinstance(prompt, str)
    text = prompt + response if plain else _chat(_joined(prompt, response), settings, tokenizer)
    return encode([rendered(text, settings, tokenizer)], [plain], tokenizer)[0]


def masked_ids(
    prompt: Content, response: Any, settings: SupervisedDataSettings, tokenizer: Any
) -> tuple[list[int], list[bool]]:
    """The text is tokenised as a whole, and a token counts if any of its characters is the assistant's."""
    plain = isinstance(prompt, str)
    if isinstance(prompt, str):
        text = prompt + response
        spans = [(len(prompt), len(text))]
    else:
        text, spans = _assistant_spans(prompt, response, settings, tokenizer)
    # The rule of `encode`, which gives no offsets.
    special = plain and not (tokenizer.bos_token and text.startswith(tokenizer.bos_token))
    output = tokenizer(
        rendered(text, settings, tokenizer),
        add_special_tokens=special,
        return_offsets_mapping=True,
        verbose=False,
    )
    if "offset_mapping" not in output:
        raise UserError(
            "the tokenizer of model.path cannot place its tokens in a text; it needs tokenizer.json"
        )
    ids, (starts, stops) = output["input_ids"], np.reshape(output["offset_mapping"], (-1, 2)).T
    mask = np.any([(stops > start) & (starts < stop) for start, stop in spans], axis=0).tolist()
    if not plain:
        return ids, mask
    if tokenizer.eos_token_id is None:
        raise UserError("a text response must end in EOS, and the tokenizer of model.path has none")
    last = len(ids) - (ids[-1:] == [tokenizer.eos_token_id])
    return [*ids[:last], tokenizer.eos_token_id], [*mask[:last], True]


def _joined(prompt: Any, response: Content) -> Messages:
    if not isinstance(response, str):
        return prompt + response
    if prompt[-1]["role"] == "assistant":  # the prompt began the reply
        return [*prompt[:-1], prompt[-1] | {"content": prompt[-1]["content"] + response}]
    return [*prompt, {"role": "assistant", "content": response}]


def _assistant_spans(
    prompt: Messages, response: Content, settings: SupervisedDataSettings, tokenizer: Any
) -> tuple[str, list[tuple[int, int]]]:
    """A reply begins where the model would start sampling, and ends with the conversation up to there."""
    messages = _joined(prompt, response)
    text, spans = _chat(messages, settings, tokenizer), []
    for index in range(min(len(prompt), len(messages) - 1), len(messages)):
        if messages[index]["role"] != "assistant":
            continue
        if index < len(prompt):
            before = rendered(prompt, settings, tokenizer)
        else:
            before = _chat(messages[:index], settings, tokenizer, cue=True)
        # Sampling stops at the end token, so white space after it is the template's and not the model's.
        through = _chat(messages[: index + 1], settings, tokenizer).rstrip()
        if not (text.startswith(through) and text.startswith(before) and len(before) < len(through)):
            raise UserError(
                f"cannot find the assistant's tokens of message {index + 1}: the chat template does not "
                "write the conversation as its generation prompt, then the reply, then the rest. Give one "
                "that does as data.chat_template_kwargs.chat_template, or use text for prompt and response"
            )
        spans.append((len(before), len(through)))
    return text, spans


def _chat(messages: Messages, settings: SupervisedDataSettings, tokenizer: Any, cue: bool = False) -> str:
    if not tokenizer.chat_template:
        raise UserError(
            "the row is a conversation, but the tokenizer of model.path has no chat template. "
            "Use text, or give one as data.chat_template_kwargs.chat_template"
        )
    try:
        return tokenizer.apply_chat_template(
            messages, tokenize=False, add_generation_prompt=cue, **settings.chat_template_kwargs
        )
    except Exception as error:  # a template is a program, and may raise anything
        raise UserError(f"the chat template refuses this conversation: {error}") from None
