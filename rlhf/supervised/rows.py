"""From a row, in any of TRL's forms, to a prompt and the responses that follow it."""

from collections.abc import Sequence
from typing import Any

from models.errors import UserError
from rlhf.config.data import DataSettings
from rlhf.config.supervised import PairDataSettings, SFTDataSettings, SupervisedDataSettings
from rlhf.data.columns import Row, find, require
from rlhf.data.rendering import Messages, as_messages, prompt_content

type Content = str | Messages


def response_columns(row: Row, settings: SupervisedDataSettings) -> dict[str, str]:
    """Each key that names a response, with its column."""
    if isinstance(settings, PairDataSettings):
        return {"data.chosen_key": settings.chosen_key, "data.rejected_key": settings.rejected_key}
    assert isinstance(settings, SFTDataSettings)
    whole = find(row, "completion", None) is None and find(row, "messages", None) is not None
    return {"data.completion_key": settings.completion_key or ("messages" if whole else "completion")}


def split_row(row: Row, settings: SupervisedDataSettings) -> tuple[Content, list[Any]]:
    """The prompt, as `rlhf train` would read it, and one or two responses: text or messages each."""
    responses = [_response(row, name, key) for key, name in response_columns(row, settings).items()]
    if len({type(each) for each in responses}) > 1:
        raise UserError("one response is text and the other messages; give both in the same form")
    given = find(row, settings.prompt_key, None)
    if settings.prompt_key != "prompt":  # the user named it, so a typing error must not pass for "no prompt"
        require(row, settings.prompt_key, "data.prompt_key")
    shared: Content | None = None
    if isinstance(responses[0], str):
        as_it_is = not (settings.prompt_template or settings.as_chat or settings.system_prompt)
        if given is None and len(responses) == 2 and as_it_is:
            shared = responses[0][: common_length(responses)].rstrip()  # a space goes with the next word
    elif given is None or _repeats(responses[0], given, settings.prompt_key):
        shared = _shared_turns(responses)
    if shared:
        row, responses = row | {settings.prompt_key: shared}, [each[len(shared) :] for each in responses]
    prompt = prompt_content(row, settings)
    if isinstance(prompt, str) and not isinstance(responses[0], str):
        prompt = [{"role": "user", "content": prompt}]
    return prompt, responses


def common_length(rows: Sequence[Sequence[Any]]) -> int:
    """Of the start that one or two sequences share."""
    pairs = enumerate(zip(rows[0], rows[-1], strict=False))
    return next((index for index, (first, last) in pairs if first != last), min(map(len, rows)))


def _response(row: Row, column: str, key: str) -> Any:
    value = require(row, column, key)
    if value is None or (isinstance(value, str) and not value.strip()):
        raise UserError(f"the column {column!r} is empty; fill it in or remove the row")
    # Read as a prompt without any setting, which checks messages and finds them in a table's cell.
    content = prompt_content(row, DataSettings.model_construct(train="", prompt_key=column))
    if not isinstance(content, str) and all(message["role"] != "assistant" for message in content):
        raise UserError(f"the column {column!r} has no message with the role 'assistant'")
    return content


def _repeats(messages: Messages, prompt: Any, column: str) -> bool:
    """Many data sets have whole conversations, and their prompt once more in a column of its own."""
    if isinstance(prompt, str):
        return messages[0]["role"] != "assistant"
    return as_messages(prompt, column) == messages[: len(prompt)]


def _shared_turns(conversations: list[Messages]) -> Messages:
    """What precedes the first reply of one conversation, or the reply at which two of them part."""
    turns = list(zip(*conversations, strict=False))
    replies = [
        index
        for index, turn in enumerate(turns[: common_length(conversations) + 1])
        if index and all(message["role"] == "assistant" for message in turn)
    ]
    if replies:
        return conversations[0][: replies[0] if len(conversations) == 1 else replies[-1]]
    if conversations[0][0]["role"] == "assistant":
        return []
    raise UserError(
        "the two conversations differ before the assistant's first reply, so they share no prompt"
    )
