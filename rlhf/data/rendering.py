"""From a row to the text that the model reads."""

import json
import re
from typing import Any

from models.errors import UserError
from rlhf.config.data import PLACEHOLDER, DataSettings
from rlhf.data.columns import Row, find, require

type Messages = list[dict[str, Any]]

MAX_PROMPT_CHARACTERS = 4_000_000
_MESSAGES_AS_TEXT = re.compile(r"""\[\s*\{\s*["'](role|content)["']\s*:""")


def prompt_content(row: Row, settings: DataSettings) -> str | Messages:
    """The row's prompt after `data.prompt_template`, `data.as_chat` and `data.system_prompt`."""
    template = settings.prompt_template
    content: str | Messages = ""
    if template is None or settings.prompt_key in settings.template_columns():
        content = _checked(require(row, settings.prompt_key, "data.prompt_key"), settings.prompt_key)
    if isinstance(content, str):
        content = _filled(template, content, row) if template else content
        if not (settings.as_chat or settings.system_prompt):
            return content
        content = [{"role": "user", "content": content}]
    elif template:
        last = next((message for message in reversed(content) if message["role"] == "user"), None)
        if last is None:
            raise UserError("data.prompt_template wraps the last user message, and this prompt has none")
        last["content"] = _filled(template, last["content"], row)
    if settings.system_prompt:
        content = content[1:] if content[0]["role"] == "system" else content
        content = [{"role": "system", "content": settings.system_prompt}, *content]
    return content


def rendered(content: str | Messages, settings: DataSettings, tokenizer: Any) -> str:
    text = content if isinstance(content, str) else _through_chat_template(content, settings, tokenizer)
    if len(text) > MAX_PROMPT_CHARACTERS:
        raise UserError(f"the prompt has more than {MAX_PROMPT_CHARACTERS:,} characters")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise UserError(f"the prompt holds half a character, {text[error.start]!a}; remove it") from None
    return text


def check_template_variables(settings: DataSettings, tokenizer: Any) -> None:
    variables = dict(settings.chat_template_kwargs)
    template = str(variables.pop("chat_template", tokenizer.chat_template))
    for name in variables:
        if name not in template:
            raise UserError(f"data.chat_template_kwargs.{name}: the chat template has no such variable")


def as_messages(value: Any, column: str) -> Messages:
    if not isinstance(value, list) or not value:
        raise UserError(f"the column {column!r} must hold text or a list of messages, not {value!r:.80}")
    messages = []
    for given in value:
        role, content = find(given, "role", None), find(given, "content", None)
        if isinstance(content, list) and all(isinstance(find(part, "text"), str) for part in content):
            content = "".join(find(part, "text") for part in content)
        if not isinstance(role, str) or not (isinstance(content, str) or find(given, "tool_calls", None)):
            raise UserError(f"a message in {column!r} needs a role and text as its content: {given!r:.120}")
        # Arrow gives each message the keys of all the others, as nulls; templates test for their presence.
        others = {name: each for name, each in given.items() if each is not None}
        messages.append(others | {"role": role.strip().lower(), "content": content or ""})
    return messages


def _checked(value: Any, column: str) -> str | Messages:
    if value is None or (isinstance(value, str) and not value.strip()):
        raise UserError(f"the column {column!r} is empty; fill in the prompt or remove the row")
    if isinstance(value, str):
        if not _MESSAGES_AS_TEXT.match(value):
            return value
        try:
            value = json.loads(value)  # the only way for a table's cell to hold messages
        except (ValueError, RecursionError):
            raise UserError(f"the column {column!r} holds messages as text that is not JSON") from None
    return as_messages(value, column)


def _filled(template: str, prompt: str, row: Row) -> str:
    def value(match: re.Match[str]) -> str:
        escaped, name = match.groups()
        if escaped or name == "prompt":
            return escaped or prompt
        cell = require(row, name, f"data.prompt_template; write {{{{{name}}}}} for the text {{{name}}}")
        if not isinstance(cell, str | int | float):
            raise UserError(f"data.prompt_template needs text in the column {name!r}, not {cell!r:.80}")
        return str(cell)

    return PLACEHOLDER.sub(value, template)


def _through_chat_template(messages: Messages, settings: DataSettings, tokenizer: Any) -> str:
    if not tokenizer.chat_template and "chat_template" not in settings.chat_template_kwargs:
        raise UserError(
            "the prompt is a conversation, but the tokenizer of model.path has no chat template. "
            "Use string prompts, or give one as data.chat_template_kwargs.chat_template"
        )
    begun = messages[-1]["role"] == "assistant"
    try:
        return tokenizer.apply_chat_template(
            messages,
            tokenize=False,
            add_generation_prompt=not begun,
            continue_final_message=begun,
            **settings.chat_template_kwargs,
        )
    except Exception as error:  # a template is a program, and may raise anything
        raise UserError(f"the chat template refuses this prompt: {error}") from None
