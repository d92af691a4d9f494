"""OpenAI's Responses API, as the `openai` client, the Agents SDK and Codex use it."""

import json
import secrets
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any, ClassVar, Literal

from pydantic import BaseModel

from rlhf.agents.endpoint.request import Arguments, Json, Request, outcome
from rlhf.agents.history import Call
from rlhf.chat.messages import Message, Messages, Output, function_schema, text_of
from workers.prefixes import common_length

# Some clients send back only a reasoning item's `encrypted_content`. Ours is the text, after this.
_UNENCRYPTED = "plain:"
_LAST_INPUT = "last input"
_FREE_TEXT = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}
# An item's type -> the field that a stream fills, and the name of the events that fill it
_STREAMED = {
    "reasoning": ("content", "reasoning_text"),
    "message": ("content", "output_text"),
    "function_call": ("arguments", "function_call_arguments"),
    "custom_tool_call": ("input", "custom_tool_call_input"),
}


class _Text(BaseModel):
    type: Literal["input_text", "output_text", "text", "reasoning_text", "summary_text"]
    text: str


class _Image(BaseModel):
    type: Literal["input_image"]
    image_url: str  # no file is stored here, so none has a `file_id`


class _Item(BaseModel):
    type: Literal[
        "message",
        "reasoning",
        "function_call",
        "function_call_output",
        "custom_tool_call",
        "custom_tool_call_output",
        "item_reference",
    ] = "message"
    id: str | None = None
    role: Literal["user", "assistant", "system", "developer"] | None = None
    content: str | list[_Text | _Image] | None = None
    summary: list[_Text] | None = None
    encrypted_content: str | None = None
    call_id: str | None = None
    name: str | None = None
    namespace: str | None = None
    arguments: str | None = None
    input: str | None = None
    output: str | list[_Text | _Image] | None = None


class _Tool(BaseModel):
    type: Literal["function", "custom", "namespace"]  # the others run on OpenAI's servers, or have no schema
    name: str
    description: str | None = None
    parameters: Json | None = None
    format: Json | None = None
    tools: list["_Tool"] = []

    def schema_as(self, name: str) -> Json:
        """A custom tool takes free text. To the model it is a function of that text."""
        if self.type != "custom":
            return function_schema(name, self.description, self.parameters)
        grammar = (self.format or {}).get("definition")
        parts = self.description, grammar and f"The input follows this grammar:\n{grammar}"
        return function_schema(name, "\n".join(filter(None, parts)), _FREE_TEXT)


class _Reasoning(BaseModel):
    effort: str | None = None


class ResponsesRequest(Request):
    UNSUPPORTED: ClassVar = {
        "text.format": ({"type": "text"},),
        "top_logprobs": (0,),
        "truncation": ("disabled",),
        "background": (False,),
        "context_management": ([],),
        "conversation": (),
        "prompt": (),
    }

    input: str | list[_Item]
    instructions: str | None = None
    previous_response_id: str | None = None
    tools: list[_Tool] | None = None
    tool_choice: Literal["auto", "none"] | None = None
    max_output_tokens: int | None = None
    reasoning: _Reasoning | None = None
    include: list[str] | None = None
    _events_sent: int = 0

    def arguments(self, stored: Json) -> Arguments:
        if "message.output_text.logprobs" in (self.include or ()):
            raise ValueError("include: log-probs are not supported in training")
        system = [{"role": "system", "content": self.instructions}] if self.instructions else []
        tools = [tool.schema_as(name) for name, (_, tool) in self._tools_by_name.items()]
        return Arguments(
            system + _messages_of(self._items(stored)),
            [] if self.tool_choice == "none" else self.tools and tools,
            self.max_output_tokens,
            None,
            self.variables(reasoning_effort=self.reasoning and self.reasoning.effort),
        )

    def answer(self, call: Call | None, stored: Json) -> Json:
        reply, read, written = outcome(call)
        output = [{"id": secrets.token_hex(12), "status": "completed"} | each for each in self._output(reply)]
        items = list(map(_Item.model_validate, output))
        # A client may send the whole conversation each time, which is kept once.
        last, given = stored.get(_LAST_INPUT, []), self._items(stored)
        same = common_length([last, given])
        stored[_LAST_INPUT] = last[:same] + given[same:]
        stored[self._response["id"]] = stored[_LAST_INPUT] + items
        stored.update({str(item.id): [item] for item in items})
        # Codex sends a request again if its response is incomplete, and the Agents SDK raises. A limit of the
        # run's is to do neither, so only the request's own is reported.
        is_cut = call and call.truncated and written == self.max_output_tokens
        return self._response | {
            "status": "incomplete" if is_cut else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
            "output": output,
            "usage": {
                "input_tokens": read,
                "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
                "output_tokens": written,
                "output_tokens_details": {"reasoning_tokens": 0},
                "total_tokens": read + written,
            },
        }

    def events(self, answer: Json) -> Iterator[Json]:
        for index, item in enumerate(answer["output"]):
            field, name = _STREAMED[item["type"]]
            begun = item | {"status": "in_progress", field: type(item[field])()}
            yield self._event("output_item.added", output_index=index, item=begun)
            place = {"output_index": index, "item_id": item["id"]}
            if field == "content":
                (part,), place = item["content"], place | {"content_index": 0}
                yield self._event("content_part.added", **place, part=part | {"text": ""})
                yield self._event(f"{name}.delta", **place, delta=part["text"], logprobs=[])
                yield self._event(f"{name}.done", **place, text=part["text"], logprobs=[])
                yield self._event("content_part.done", **place, part=part)
            else:
                yield self._event(f"{name}.delta", **place, delta=item[field])
                yield self._event(f"{name}.done", **place, **{field: item[field]})
            yield self._event("output_item.done", output_index=index, item=item)
        yield self._event(answer["status"], response=answer)

    def heartbeat(self) -> Json:
        """Codex does not count a comment as a sign of life."""
        return self._event("in_progress" if self._events_sent else "created", response=self._response)

    @cached_property
    def _response(self) -> Json:
        """What is known of the response before it is sampled."""
        return {
            "id": f"resp_{secrets.token_hex(12)}",
            "object": "response",
            "created_at": 0,
            "status": "in_progress",
            "model": self.model,
            "previous_response_id": self.previous_response_id,
            "output": [],
            "tools": [],
            "tool_choice": self.tool_choice or "auto",
            "parallel_tool_calls": True,
        }

    def _event(self, kind: str, **fields: Any) -> Json:
        self._events_sent += 1
        return {"type": f"response.{kind}", "sequence_number": self._events_sent - 1, **fields}

    @cached_property
    def _tools_by_name(self) -> dict[str, tuple[str | None, _Tool]]:
        """Each with its namespace, by the name that the model sees."""
        found: list[tuple[str | None, _Tool]] = []
        for tool in self.tools or ():
            found += (
                [(tool.name, each) for each in tool.tools] if tool.type == "namespace" else [(None, tool)]
            )
        return {_full_name(namespace, tool.name): (namespace, tool) for namespace, tool in found}

    def _items(self, stored: Json) -> list[_Item]:
        """The whole conversation, but for `instructions`, which no later response inherits."""

        def recalled(key: str, own_id: str | None) -> list[_Item]:
            if own_id not in stored:
                raise ValueError(f"{key}: this episode has nothing with the id {own_id!r:.60}")
            return stored[str(own_id)]

        previous = self.previous_response_id
        items = list(recalled("previous_response_id", previous)) if previous else []
        for item in [_Item(role="user", content=self.input)] if isinstance(self.input, str) else self.input:
            is_reference = item.type == "item_reference" or item.model_fields_set == {"id"}
            items += recalled("input", item.id) if is_reference else [item]
        return items

    def _output(self, reply: Message) -> Iterator[Json]:
        if reasoning := reply.get("reasoning_content"):
            texts = {"content": [{"type": "reasoning_text", "text": reasoning}], "summary": []}
            yield {"type": "reasoning", **texts, "encrypted_content": _UNENCRYPTED + reasoning}
        if reply["content"] or "tool_calls" not in reply:
            part = {"type": "output_text", "text": reply["content"], "annotations": []}
            yield {"type": "message", "role": "assistant", "content": [part]}
        for call in reply.get("tool_calls", ()):
            name, arguments = call["function"]["name"], call["function"]["arguments"]
            namespace, tool = self._tools_by_name.get(name, (None, None))
            item = {"call_id": call["id"], "name": tool.name if tool else name}
            item |= {"namespace": namespace} if namespace else {}
            written = json.dumps(arguments, ensure_ascii=False)
            if tool and tool.type == "custom":
                text = arguments.get("input")
                yield item | {"type": "custom_tool_call", "input": text if isinstance(text, str) else written}
            else:
                yield item | {"type": "function_call", "arguments": written}


def _messages_of(items: list[_Item]) -> Messages:
    """The items as messages. Reasoning, text and calls that follow in this order are one reply."""
    messages: Messages = []

    def reply_without(*fields: str) -> Message:
        if not messages or messages[-1]["role"] != "assistant" or messages[-1].keys() & fields:
            messages.append({"role": "assistant"})
        return messages[-1]

    for item in items:
        if item.type == "reasoning":
            reply_without("reasoning_content", "content", "tool_calls")["reasoning_content"] = _reasoning(
                item
            )
        elif item.type in ("function_call", "custom_tool_call"):
            arguments = item.arguments if item.type == "function_call" else {"input": item.input}
            function = {"name": item.name and _full_name(item.namespace, item.name), "arguments": arguments}
            reply_without().setdefault("tool_calls", []).append({"id": item.call_id, "function": function})
        elif item.type != "message":
            messages.append({"role": "tool", "tool_call_id": item.call_id, "content": _content(item.output)})
        elif item.role == "assistant":
            reply_without("content", "tool_calls")["content"] = _content(item.content)
        else:
            messages.append({"role": item.role, "content": _content(item.content)})
    return messages


def _reasoning(item: _Item) -> str:
    if item.content or not item.encrypted_content:
        return text_of(_content(item.content or item.summary))
    if not item.encrypted_content.startswith(_UNENCRYPTED):
        raise ValueError(
            "input: a reasoning item's encrypted_content is another server's, and cannot be read"
        )
    return item.encrypted_content.removeprefix(_UNENCRYPTED)


def _content(content: str | Sequence[_Text | _Image] | None) -> Output:
    """Text, or content parts."""
    if isinstance(content, str):
        return content
    return [each.model_dump() for each in content or ()] or ""


def _full_name(namespace: str | None, name: str) -> str:
    return f"{namespace}.{name}" if namespace else name
