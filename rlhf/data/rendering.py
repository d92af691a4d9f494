"""From a row to its prompt, as the `data.*` keys shape it."""

import re

from models.errors import UserError
from rlhf.chat.messages import SYSTEM_ROLES, Content, Messages
from rlhf.chat.plain import from_json
from rlhf.chat.template import ChatTemplate, Variables
from rlhf.config.data import PLACEHOLDER, DataSettings
from rlhf.data.columns import Row, find, folded, is_blank, require
from rlhf.data.images import RowImages
from rlhf.data.messages import content_of, tools_of


def prompt_content(
    row: Row, settings: DataSettings, images: RowImages, content: Content | None = None
) -> Content:
    """The row's prompt after `data.prompt_template`, `data.as_chat` and `data.system_prompt`.

    `content` stands in for the prompt's column.
    """
    template = settings.prompt_template
    if template is not None and settings.prompt_key not in settings.template_columns():
        content = ""
    elif content is None:
        content = content_of(row, settings.prompt_key, "data.prompt_key", images)
    if isinstance(content, str):
        content = filled(template, content, row) if template else content
        if not (settings.as_chat or settings.system_prompt):
            return content
        content = [{"role": "user", "content": content}]
    elif template:
        last = next((message for message in reversed(content) if message["role"] == "user"), None)
        if last is None:
            raise UserError("data.prompt_template wraps the last user message, and this prompt has none")
        last["content"] = filled(template, last["content"], row)
    return with_system_turn(content, row, settings)


def with_system_turn(messages: Messages, row: Row, settings: DataSettings) -> Messages:
    """The messages, begun by `data.system_prompt`, or else by the row's column `system`."""
    own = [message["content"] for message in messages[:1] if message["role"] in SYSTEM_ROLES]
    if settings.system_prompt:
        return [{"role": "system", "content": settings.system_prompt}, *messages[len(own) :]]
    column = find(row, "system", None)
    has_text = isinstance(column, str) and column.strip()
    if not has_text or "system" in map(folded, settings.template_columns()):  # or the prompt shows it already
        return messages
    if own and own[0].strip() not in ("", column.strip()):
        raise UserError("the column 'system' differs from the prompt's own system message; remove one")
    if own and own[0].strip():
        return messages
    return [{"role": "system", "content": column}, *messages[len(own) :]]


def template_variables(
    row: Row, prompt: Content, settings: DataSettings, template: ChatTemplate
) -> Variables:
    """What the row gives the chat template besides its messages: `tools` and `chat_template_kwargs`."""
    tools_in_text = settings.prompt_template is not None and "tools" in settings.template_columns()
    has_tools = not tools_in_text and find(row, "tools", None)
    if isinstance(prompt, str):
        if has_tools:
            template.warn_once("the column 'tools' is not shown: a string prompt needs data.as_chat=true")
        return {}
    own = from_json(find(row, "chat_template_kwargs", None))
    if not (is_blank(own) or isinstance(own, dict)):
        raise UserError(f"the column 'chat_template_kwargs' must hold a mapping, not {own!r:.80}")
    variables = {name: value for name, value in (own or {}).items() if value is not None}
    thinks = find(row, "enable_thinking", None)  # a column of verl's
    if thinks is not None and "enable_thinking" in template.source:
        thinks = from_json(str(thinks).lower())
        if thinks in (0, 1):
            variables = {"enable_thinking": bool(thinks)} | variables
    if has_tools:
        if "tools" not in template.source:
            template.warn_once("the chat template has no place for tools, so the column 'tools' is not shown")
        elif tools := tools_of(row):
            variables["tools"] = tools
    return variables


def filled(template: str, prompt: str, row: Row, key: str = "data.prompt_template") -> str:
    """The template with the prompt and the row's cells in it. `key` is the setting that holds it."""

    def value(match: re.Match[str]) -> str:
        escaped, name = match.groups()
        if escaped or name == "prompt":
            return escaped or prompt
        cell = require(row, name, f"{key}; write {{{{{name}}}}} for the text {{{name}}}")
        if isinstance(cell, list) and all(isinstance(line, str) for line in cell):  # as MBPP's tests
            return "\n".join(cell)
        if not isinstance(cell, str | int | float):
            raise UserError(f"{key} needs text in the column {name!r}, not {cell!r:.80}")
        return str(cell)

    return PLACEHOLDER.sub(value, template)
