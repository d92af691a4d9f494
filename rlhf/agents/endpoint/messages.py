"""Anthropic's Messages API, as the `anthropic` client and Claude Code use it."""

import json
import secrets
from collections.abc import Iterator, Sequence
from typing import ClassVar, Literal

from pydantic import BaseModel

from rlhf.agents.endpoint.request import Arguments, Json, Request, outcome
from rlhf.agents.history import Call
from rlhf.chat.messages import Message, Messages, Output, function_schema

# Claude Code's first system block. It is meant for the server, and changes with every request.
_BILLING_HEADER = "x-anthropic-billing-header:"
_KEEP_THINKING = {"type": "clear_thinking_20251015", "keep": "all"}
_SIGNATURE = "unsigned"  # clients drop a thinking block that has none
_THINKS = {"enabled": True, "disabled": False, "adaptive": None}


class _Text(BaseModel):
    type: Literal["text"]
    text: str


class _Image(BaseModel):
    type: Literal["image"]
    source: Json


class _Block(BaseModel):
    type: Literal["text", "image", "thinking", "tool_use", "tool_result"]
    source: Json | None = None
    text: str = ""
    thinking: str = ""
    id: str | None = None
    name: str | None = None
    input: Json = {}
    tool_use_id: str | None = None
    content: str | list[_Text | _Image] | None = None


class _Message(BaseModel):
    role: Literal["user", "assistant", "system"]
    content: str | list[_Block]


class _Tool(BaseModel):
    type: Literal["custom"] | None = None  # the others run on Anthropic's servers, or have no schema
    name: str
    description: str | None = None
    input_schema: Json


class _ToolChoice(BaseModel):
    type: Literal["auto", "none"]


class _Thinking(BaseModel):
    type: Literal["enabled", "disabled", "adaptive"]


class _OutputConfig(BaseModel):
    effort: str | None = None


class MessagesRequest(Request):
    UNSUPPORTED: ClassVar = {
        "output_config.format": (),
        "output_format": (),
        "context_management.edits": ([], [_KEEP_THINKING]),
        "compaction": (),
        "container": (),
        "mcp_servers": ([],),
        "resumption": (),
        "thread": (),
    }

    messages: list[_Message]
    system: str | list[_Text] | None = None
    tools: list[_Tool] | None = None
    tool_choice: _ToolChoice | None = None
    max_tokens: int | None = None
    stop_sequences: list[str] | None = None
    thinking: _Thinking | None = None
    output_config: _OutputConfig | None = None

    def arguments(self, stored: Json) -> Arguments:
        system = self.system
        if isinstance(system, list):
            system = "".join(block.text for block in system if not block.text.startswith(_BILLING_HEADER))
        messages = [{"role": "system", "content": system}] if system else []
        for message in self.messages:
            messages += _messages_of(message)
        tools = [function_schema(x.name, x.description, x.input_schema) for x in self.tools or ()]
        if self.tool_choice and self.tool_choice.type == "none":
            tools = []
        variables = self.variables(
            enable_thinking=self.thinking and _THINKS[self.thinking.type],
            reasoning_effort=self.output_config and self.output_config.effort,
        )
        return Arguments(messages, self.tools and tools, self.max_tokens, self.stop_sequences, variables)

    def answer(self, call: Call | None, stored: Json) -> Json:
        reply, read, written = outcome(call)
        stop, reason = call and call.stop, "end_turn"
        if "tool_calls" in reply:
            reason = "tool_use"
        elif stop:
            reason = "stop_sequence"
        elif call and call.truncated:
            reason = "max_tokens"
        return {
            "id": f"msg_{secrets.token_hex(12)}",
            "type": "message",
            "role": "assistant",
            "model": self.model,
            "content": list(_blocks_of(reply)),
            "stop_reason": reason,
            "stop_sequence": stop if reason == "stop_sequence" else None,
            "usage": {"input_tokens": read, "output_tokens": written},
        }

    def events(self, answer: Json) -> Iterator[Json]:
        ending, usage = {name: answer[name] for name in ("stop_reason", "stop_sequence")}, answer["usage"]
        begun: Json = dict.fromkeys(ending) | {"content": [], "usage": usage | {"output_tokens": 0}}
        yield {"type": "message_start", "message": answer | begun}
        for index, block in enumerate(answer["content"]):
            if block["type"] == "tool_use":
                empty: Json = {"input": {}}
                deltas = [{"type": "input_json_delta", "partial_json": json.dumps(block["input"])}]
            else:
                empty = dict.fromkeys([name for name in block if name != "type"], "")
                deltas = [{"type": f"{name}_delta", name: block[name]} for name in empty]
            yield {"type": "content_block_start", "index": index, "content_block": block | empty}
            yield from ({"type": "content_block_delta", "index": index, "delta": each} for each in deltas)
            yield {"type": "content_block_stop", "index": index}
        yield {"type": "message_delta", "delta": ending, "usage": usage}
        yield {"type": "message_stop"}

    def heartbeat(self) -> Json:
        return {"type": "ping"}

    @staticmethod
    def error(text: str, status: int) -> Json:
        kind = "not_found_error" if status == 404 else "invalid_request_error"
        return {"type": "error", "error": {"type": kind, "message": text}}


def _messages_of(given: _Message) -> Messages:
    """The message for a chat template, after a message for each tool result in it."""
    if isinstance(given.content, str):
        return [{"role": given.role, "content": given.content}]
    results, calls, texts, thoughts = [], [], [], []
    for block in given.content:
        if block.type in ("text", "image"):
            texts.append(block)
        elif given.role != ("user" if block.type == "tool_result" else "assistant"):
            raise ValueError(f"messages: the role {given.role!r} cannot have a {block.type} block")
        elif block.type == "tool_result":
            results.append(
                {"role": "tool", "tool_call_id": block.tool_use_id, "content": _content(block.content)}
            )
        elif block.type == "tool_use":
            calls.append({"id": block.id, "function": {"name": block.name, "arguments": block.input}})
        else:
            thoughts.append(block.thinking)
    if results and not texts:
        return results
    message = {"role": given.role, "content": _content(texts), "tool_calls": calls}
    return [*results, message | {"reasoning_content": "".join(thoughts) or None}]


def _content(blocks: str | Sequence[_Text | _Image | _Block] | None) -> Output:
    """Text, or content parts."""
    if not blocks:
        return ""
    if isinstance(blocks, str):
        return blocks
    return [each.model_dump(include={"type", "text" if each.type == "text" else "source"}) for each in blocks]


def _blocks_of(reply: Message) -> Iterator[Json]:
    if "reasoning_content" in reply:
        yield {"type": "thinking", "thinking": reply["reasoning_content"], "signature": _SIGNATURE}
    if reply["content"] or "tool_calls" not in reply:
        yield {"type": "text", "text": reply["content"]}
    for call in reply.get("tool_calls", ()):
        function = call["function"]
        yield {"type": "tool_use", "id": call["id"], "name": function["name"], "input": function["arguments"]}
