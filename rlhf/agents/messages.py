"""Messages as agents and their clients send them, in the one form that chat templates expect."""

from collections.abc import Mapping
from typing import Any

from rlhf.data.columns import from_json
from rlhf.data.messages import Message, Messages

MAX_CHARACTERS = 4_000_000
REASONING = ("reasoning_content", "reasoning", "thinking")  # Qwen's and GLM's, vLLM's, gpt-oss's


def normalised(messages: Any) -> Messages:
    """Copies without null fields, with text as content and with each call's arguments as a mapping."""
    if not isinstance(messages, list | tuple) or not messages:
        raise ValueError(f"messages must be a list of at least one message, not {messages!r:.80}")
    copies = [_message(each) for each in messages]
    if sum(len(each["content"]) for each in copies) > MAX_CHARACTERS:
        raise ValueError(f"the messages have more than {MAX_CHARACTERS:,} characters")
    names = {
        call.get("id"): call["function"]["name"] for each in copies for call in each.get("tool_calls", ())
    }
    for each in copies:
        if each["role"] == "tool" and each.get("tool_call_id", "") in names:  # some templates print it
            each.setdefault("name", names[each["tool_call_id"]])
    return copies


def with_all_spellings(message: Message) -> Message:
    """The message with its reasoning under every name that a template may read."""
    reasoning = next((message[name] for name in REASONING if message.get(name)), None)
    return message | dict.fromkeys(REASONING, reasoning) if reasoning else message


def _message(given: Any) -> Message:
    given = given.model_dump() if hasattr(given, "model_dump") else given
    if not isinstance(given, Mapping) or not isinstance(given.get("role"), str):
        raise ValueError(f"a message must be a mapping with a role, not {given!r:.80}")
    message = {name: value for name, value in given.items() if value not in (None, [])}
    message["content"] = text_of(message.get("content", ""))
    if message["role"] == "developer":  # OpenAI's newer name, which most templates drop
        message["role"] = "system"
    if "tool_calls" in message:
        message["tool_calls"] = [_call(each) for each in message["tool_calls"]]
    return message


def text_of(content: Any) -> str:
    """Text, or the text of a list of content parts. Half characters are replaced."""
    if isinstance(content, list) and all(isinstance(part, Mapping) and "text" in part for part in content):
        content = "".join(part["text"] for part in content)
    if not isinstance(content, str):
        raise ValueError(f"a message's content must be text or text parts, not {content!r:.80}")
    return content.encode(errors="replace").decode()


def _call(given: Any) -> dict[str, Any]:
    function = given.get("function") if isinstance(given, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise ValueError(f"a tool call must have a function with a name, not {given!r:.80}")
    arguments = from_json(function.get("arguments") or {})
    call = {"type": "function", "function": {"name": function["name"], "arguments": arguments}}
    return {"id": given["id"], **call} if given.get("id") else call
