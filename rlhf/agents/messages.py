"""Messages as agents and their clients send them, in the one form that chat templates expect."""

import json
from collections.abc import Mapping
from datetime import date, time
from decimal import Decimal
from enum import Enum
from typing import Any

from rlhf.data.columns import from_json, nested_deeper
from rlhf.data.messages import Message, Messages

MAX_CHARACTERS = 4_000_000  # as JSON
MAX_DEPTH = 100
REASONING = ("reasoning_content", "reasoning", "thinking")  # Qwen's and GLM's, vLLM's, gpt-oss's


def normalised(messages: Any) -> Messages:
    """Copies in plain JSON, without null fields, with text as content and each call's arguments parsed."""
    messages = plain_json(messages, "messages")
    if not isinstance(messages, list) or not messages:
        raise ValueError(f"messages must be a list of at least one message, not {messages!r:.80}")
    copies = [_message(each) for each in messages]
    names = {
        call.get("id"): call["function"]["name"] for each in copies for call in each.get("tool_calls", ())
    }
    for each in copies:
        if each["role"] == "tool" and each.get("tool_call_id", "") in names:  # some templates print it
            each.setdefault("name", names[each["tool_call_id"]])
    return copies


def plain_json(value: Any, name: str) -> Any:
    """A copy that holds only JSON's types, and so can be sent to the controller and stored.

    Half characters are replaced. The error for anything else begins with `name`.
    """
    try:
        text = json.dumps(value, ensure_ascii=False, default=_in_json_types)
        if len(text) > MAX_CHARACTERS:
            raise ValueError(f"it has more than {MAX_CHARACTERS:,} characters")
        if nested_deeper(copy := json.loads(text.encode(errors="replace")), MAX_DEPTH):
            raise RecursionError
    except RecursionError:
        raise ValueError(f"{name}: it is nested more than {MAX_DEPTH} levels deep") from None
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name}: {error}") from None
    return copy


def _in_json_types(value: Any) -> Any:
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, Enum):
        return value.value
    if isinstance(value, date | time | Decimal):  # as a Parquet file's messages may hold
        return str(value)
    for method in "model_dump", "tolist":  # pydantic's models; arrays, tensors and their scalars
        if hasattr(value, method):
            return getattr(value, method)()
    raise TypeError(f"JSON cannot hold a {type(value).__name__}")


def with_all_spellings(message: Message) -> Message:
    """The message with its reasoning under every name that a template may read."""
    reasoning = next((message[name] for name in REASONING if message.get(name)), None)
    return message | dict.fromkeys(REASONING, reasoning) if reasoning else message


def _message(given: Any) -> Message:
    if not isinstance(given, dict) or not isinstance(given.get("role"), str):
        raise ValueError(f"a message must be a mapping with a role, not {given!r:.80}")
    message = {name: value for name, value in given.items() if value not in (None, [])}
    message["content"] = text_of(message.get("content", ""))
    if not isinstance(calls := message.get("tool_calls", []), list):
        raise ValueError(f"tool_calls must be a list, not {calls!r:.80}")
    return message | {"tool_calls": list(map(_call, calls))} if calls else message


def text_of(content: Any) -> str:
    """Text, or the text of a list of content parts. Half characters are replaced."""
    if isinstance(content, list) and all(isinstance(part, Mapping) and "text" in part for part in content):
        content = "".join(part["text"] for part in content)
    if not isinstance(content, str):
        raise ValueError(f"a message's content must be text or text parts, not {content!r:.80}")
    return content.encode(errors="replace").decode()


def _call(given: Any) -> dict[str, Any]:
    function = given.get("function") if isinstance(given, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise ValueError(f"a tool call must have a function with a name, not {given!r:.80}")
    if isinstance(arguments := function.get("arguments") or {}, str):
        arguments = plain_json(from_json(arguments), "a tool call's arguments")
    call = {"type": "function", "function": {"name": function["name"], "arguments": arguments}}
    return {"id": given["id"], **call} if given.get("id") else call
