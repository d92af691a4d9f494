"""From a column to text, messages or tools, in one form whichever way the file stores them."""

import re
import unicodedata
from functools import lru_cache
from typing import Any

from models.errors import UserError
from rlhf.chat.images import is_image, require_no_reply
from rlhf.chat.messages import Content, Message
from rlhf.chat.plain import from_json
from rlhf.data.columns import ABSENT, ArrowRow, Row, find, is_blank, listed, require
from rlhf.data.images import RowImages

_SHAREGPT_ROLES = {
    "system": "system",
    **dict.fromkeys(("human", "user"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "assistant", "model", "function_call"), "assistant"),
    **dict.fromkeys(("observation", "tool", "function_response"), "tool"),
}
_BEGINS_AS_MESSAGES = re.compile(r"""\s*\[\s*\{\s*["'](role|content)["']\s*:""")
_BEGINS_AS_JSON = re.compile(r'\s*"?(\[\s*"?)?\{')
_SPEAKER = re.compile(rf"""["'](role|from)["']\s*:\s*["']({"|".join(_SHAREGPT_ROLES)})["']""")


def content_of(row: Row, column: str, key: str, images: RowImages) -> Content:
    """The text or the messages in a column. `key` is the setting that names it."""
    value = require(row, column, key)
    if is_blank(value):
        raise UserError(f"the column {column!r} is empty; fill it in or remove the row")
    if isinstance(value, str):
        value = _messages_in_text(value, column)
        if isinstance(value, str):
            return value
    elif isinstance(row, ArrowRow):
        value = _without_nulls(value)
    given = [value] if isinstance(value, dict) and _is_message(value) else value
    if not isinstance(given, list) or not given:
        raise UserError(f"the column {column!r} must hold text or a list of messages, not {value!r:.80}")
    return [_message(from_json(each), column, images) for each in given]


def tools_of(row: Row) -> list[dict[str, Any]]:
    """The JSON schemas in the column `tools`."""
    value = find(row, "tools", None)
    tools = from_json(_without_nulls(value) if isinstance(row, ArrowRow) else value)
    if is_blank(tools):
        return []
    tools = [_with_parsed_function(each) for each in tools] if isinstance(tools, list) else None
    if tools is None or not all(isinstance(each, dict) for each in tools):
        raise UserError(
            f"the column 'tools' goes to the chat template, so it must hold a list of JSON schemas, not "
            f"{value!r:.80}. Rename it if it is something else"
        )
    return tools


def _with_parsed_function(tool: Any) -> Any:
    """Parquet cannot hold schemas of different shapes, so they are often JSON text, whole or in part."""
    tool = from_json(tool)
    if not isinstance(tool, dict):
        return tool
    nested = {name: _with_parsed_function(tool[name]) for name in ("function",) if name in tool}
    return tool | nested | {name: from_json(tool[name]) for name in ("parameters",) if name in tool}


def _messages_in_text(text: str, column: str) -> Any:
    """The message or messages that a text holds as JSON, or else the text."""
    if not _BEGINS_AS_JSON.match(text):
        return text
    value = from_json(from_json(text))  # some exporters encode it twice
    first = from_json(value[0]) if isinstance(value, list) and value else value
    if _is_message(first) or (isinstance(value, list) and _BEGINS_AS_MESSAGES.match(text)):
        return value
    is_list = text.lstrip().startswith("[") and text.rstrip().endswith("]")
    if value is text and (_BEGINS_AS_MESSAGES.match(text) or (is_list and _SPEAKER.search(text))):
        raise UserError(f"the column {column!r} holds messages as text that is not JSON")
    return text


def _is_message(value: Any) -> bool:
    speaker = find(value, "role", None) or find(value, "from", None)
    said = any(find(value, name) is not ABSENT for name in ("content", "value", "tool_calls"))
    return said and isinstance(speaker, str) and speaker.strip().lower() in {*_SHAREGPT_ROLES, "developer"}


def _message(given: Any, column: str, images: RowImages) -> Message:
    """The message as chat templates expect it: a plain role, text as content, and parsed tool calls."""
    role = find(given, "role", None)
    if role is None and isinstance(find(given, "from"), str):
        given = _from_sharegpt(given, column)
        role = given["role"]
    content, calls = find(given, "content", None), from_json(find(given, "tool_calls", None))
    if not calls and (call := from_json(find(given, "function_call", None))):  # OpenAI's older form
        calls = [{"type": "function", "function": call}]
    parts = list(map(from_json, content)) if isinstance(content, list) else None
    if parts is not None and all(is_image(part) or _is_text(part) for part in parts):
        if isinstance(role, str) and any(map(is_image, parts)):
            require_no_reply(_role(role))
        content = "".join(images.text_of_part(x) if is_image(x) else _text_in(x) for x in parts)
    if not isinstance(role, str) or not (isinstance(content, str) or calls):
        raise UserError(
            f"a message in {column!r} needs a role, and text or images as its content: {given!r:.120}"
        )
    # Templates test for a key's presence, so `"tool_calls": null` must mean what no such key means.
    message = {name: each for name, each in given.items() if each is not None and name != "tool_calls"}
    if calls and not is_blank(calls):
        calls = [_with_parsed_function(each) for each in calls] if isinstance(calls, list) else [None]
        if not all(isinstance(each, dict) for each in calls):
            raise UserError(f"tool_calls in {column!r} must be a list of objects: {given!r:.120}")
        message["tool_calls"] = calls
    return message | {"role": _role(role), "content": content or ""}


def _is_text(part: Any) -> bool:
    return isinstance(_text_in(part), str) and "text" in str(find(part, "type", None) or "text")


def _text_in(part: Any) -> Any:
    return find(part, "text", find(part, "value"))


@lru_cache(maxsize=64)
def _role(typed: str) -> str:
    """`user` for `User:` and the like. A role of the data's own is only put in lower case."""
    plain = unicodedata.normalize("NFKC", typed).lower().strip(" \t\n.:")
    return plain if plain in _SHAREGPT_ROLES.values() else typed.strip().lower()


def _from_sharegpt(given: Row, column: str) -> Message:
    """The message with `role` and `content` for `from` and `value`. A `function_call` becomes a tool call."""
    speaker, value = find(given, "from").strip().lower(), find(given, "value", None)
    if speaker not in _SHAREGPT_ROLES:
        raise UserError(f"a message in {column!r} is from {speaker!r}; it can be {listed(_SHAREGPT_ROLES)}")
    others = {name: each for name, each in given.items() if name not in ("from", "value")}
    if speaker != "function_call":
        return others | {"role": _SHAREGPT_ROLES[speaker], "content": value}
    calls = from_json(value)
    calls = calls if isinstance(calls, list) else [calls]
    if not all(isinstance(find(call, "name"), str) for call in calls):
        raise UserError(
            f"a function_call in {column!r} must be JSON with a name and arguments: {value!r:.120}"
        )
    return others | {
        "role": "assistant",
        "tool_calls": [{"type": "function", "function": each} for each in calls],
    }


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _without_nulls(each) for name, each in value.items() if each is not None}
    return [_without_nulls(each) for each in value] if isinstance(value, list) else value
