"""Messages, in the one form that chat templates expect."""

from collections.abc import Mapping
from typing import Any

from rlhf.chat.plain import from_json, plain_json

type Message = dict[str, Any]
type Messages = list[Message]
type Content = str | Messages
type Output = str | list[Any]  # of a tool or an environment: text, or content parts with images among them

SYSTEM_ROLES = ("system", "developer")  # the second is OpenAI's newer name
REASONING = ("reasoning_content", "reasoning", "thinking")  # Qwen's and GLM's, vLLM's, gpt-oss's
# The tags around reasoning, by the one that opens it: those of most families, Mistral's and Gemma 4's.
REASONING_TAGS = {"<think>": "</think>", "[THINK]": "[/THINK]", "<|channel>thought": "<channel|>"}


def normalised(messages: Any) -> Messages:
    """Copies in plain JSON, without null fields, with text as content and each call's arguments parsed."""
    messages = plain_json(messages, "messages")
    if not isinstance(messages, list) or not messages:
        raise ValueError(f"messages must be a list of at least one message, not {messages!r:.80}")
    return with_tool_names([_message(each) for each in messages])


def function_schema(name: str, description: str | None, parameters: dict[str, Any] | None) -> dict[str, Any]:
    """A tool as chat templates expect it."""
    parameters = parameters or {"type": "object", "properties": {}}
    function = {"name": name, "description": description or "", "parameters": parameters}
    return {"type": "function", "function": function}


def name_of(call: dict[str, Any]) -> str:
    """A call's function, which data may also give without OpenAI's wrapping."""
    return str((call.get("function") or call).get("name", ""))


def with_tool_names(messages: Messages) -> Messages:
    """Each result of a tool gets the name of the call that it answers, which some templates print."""
    names, named = {}, []
    for message in messages:
        for call in message.get("tool_calls", ()):
            names[call.get("id")] = name_of(call)
        is_nameless = message["role"] == "tool" and "name" not in message
        name = is_nameless and names.get(message.get("tool_call_id", ""))
        named.append(message | {"name": name} if name else message)
    return named


def joined(prompt: Messages, response: Content) -> Messages:
    """The whole conversation."""
    if not isinstance(response, str):
        return prompt + response
    if prompt[-1]["role"] == "assistant":  # the prompt began the reply
        return [*prompt[:-1], prompt[-1] | {"content": prompt[-1]["content"] + response}]
    return [*prompt, {"role": "assistant", "content": response}]


def with_all_spellings(message: Message) -> Message:
    """The message with its reasoning under every name that a template may read."""
    for name in REASONING:
        if message.get(name) and isinstance(message[name], str):
            return message | dict.fromkeys(REASONING, message[name])
    return message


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
