"""From a row, in any of TRL's forms or ShareGPT's, to a prompt and the responses that follow it."""

from models.errors import UserError
from rlhf.chat.messages import Content, Messages
from rlhf.config.supervised import PairDataSettings, SFTDataSettings, SupervisedDataSettings
from rlhf.data.columns import Row, find, is_blank, require
from rlhf.data.images import RowImages
from rlhf.data.messages import content_of
from rlhf.data.rendering import prompt_content, with_system_turn
from workers.prefixes import common_length

_TEXT = "text"
_COMPLETIONS = ("completion", "messages", "conversations")


def expected_columns(settings: SupervisedDataSettings) -> tuple[str, ...]:
    """The columns of which a file must have one. The first names the lines of a text file."""
    if isinstance(settings, PairDataSettings):
        return (settings.chosen_key,)
    assert isinstance(settings, SFTDataSettings)
    return (settings.completion_key,) if settings.completion_key else (_TEXT, *_COMPLETIONS)


def split_row(row: Row, settings: SupervisedDataSettings, images: RowImages) -> tuple[Content, list[Content]]:
    """The prompt, as `rlhf train` would read it, and one or two responses.

    The prompt is empty for a row that is only text, all of which is trained.
    """
    if settings.prompt_key != "prompt":  # the user named it, so a typing error must not pass for "no prompt"
        require(row, settings.prompt_key, "data.prompt_key")
    has_prompt = not is_blank(find(row, settings.prompt_key, None))
    columns = _response_columns(row, settings, has_prompt)
    responses = [_response(row, column, key, images) for key, column in columns.items()]
    texts = [each for each in responses if isinstance(each, str)]
    conversations = [each for each in responses if not isinstance(each, str)]
    if texts and conversations:
        raise UserError("one response is text and the other messages; give both in the same form")

    shared: Content = ""  # the start of the responses, where that is the prompt
    if conversations:
        if not has_prompt or _repeats(
            conversations[0], content_of(row, settings.prompt_key, "data.prompt_key", images)
        ):
            shared = _shared_turns(conversations)
    elif not (has_prompt or settings.prompt_template or settings.as_chat or settings.system_prompt):
        if list(columns.values()) == [_TEXT]:
            return images.placed("", responses)
        if len(texts) == 2:
            shared = texts[0][: common_length(texts)].rstrip()  # a space goes with the next word
    prompt = prompt_content(row, settings, images, shared or None)
    if isinstance(prompt, str) and conversations:
        prompt = with_system_turn([{"role": "user", "content": prompt}], row, settings)
    return images.placed(prompt, [each[len(shared) :] for each in responses])


def _response_columns(row: Row, settings: SupervisedDataSettings, has_prompt: bool) -> dict[str, str]:
    """Each key that names a response, with its column."""
    if isinstance(settings, PairDataSettings):
        return {"data.chosen_key": settings.chosen_key, "data.rejected_key": settings.rejected_key}
    assert isinstance(settings, SFTDataSettings)
    # Beside a prompt, `text` could be the response or the two together.
    usual = _COMPLETIONS if has_prompt else (*_COMPLETIONS, _TEXT)
    present = next((name for name in usual if not is_blank(find(row, name, None))), "completion")
    return {"data.completion_key": settings.completion_key or present}


def _response(row: Row, column: str, key: str, images: RowImages) -> Content:
    content = content_of(row, column, key, images)
    if not isinstance(content, str) and all(message["role"] != "assistant" for message in content):
        raise UserError(f"the column {column!r} has no message with the role 'assistant'")
    return content


def _repeats(messages: Messages, prompt: Content) -> bool:
    """Whether the messages begin with the prompt, which many data sets also have in a column of its own."""
    if isinstance(prompt, str):
        return messages[0]["role"] != "assistant"
    return prompt == messages[: len(prompt)]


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
