"""Reading tool calls and reasoning out of a model's reply, with transformers' parser or one of vLLM's."""

import json
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from transformers.utils.chat_parsing import parse_response
from transformers.utils.chat_parsing.response_templates import load_response_template

from models.errors import UserError
from rlhf.chat.messages import REASONING, Message, with_all_spellings
from rlhf.chat.plain import nested_deeper
from rlhf.chat.template import ChatTemplate, Variables
from workers.batch import common_length
from workers.rollout.tool_parser import parse_with_vllm, vllm_parser_names

type Schemas = list[dict[str, Any]]  # OpenAI's, one for each tool
type Parser = Callable[[str, str, Schemas], Message]  # from a context's text, the reply's and the tools

MAX_ARGUMENT_DEPTH = 64
_NAME = r"(?P<name>[\w.:-]+)"
_NAMED_OUTSIDE = {"function": {"name": "{name}", "arguments": "{content}"}}
_THINK = {"open": "<think>", "close": "</think>"}


def _tags(pattern: str) -> dict[str, Any]:
    return {"content": "xml-inline", "content_args": {"tag_pattern": pattern}, "transform": _NAMED_OUTSIDE}


# name -> a tool call and the reasoning, as fields of transformers' `response_template`
_FORMATS: dict[str, tuple[dict[str, Any], dict[str, Any]]] = {
    "hermes": (
        {"open": "<tool_call>", "close": "</tool_call>", "transform": {"function": "{content}"}},
        _THINK,
    ),
    "qwen3_xml": (
        {"open_pattern": rf"<tool_call>\s*(<function={_NAME}>)?", "close": "</tool_call>"}
        | _tags(r"<parameter=(?P<key>[^>]+)>\n?(?P<value>.*?)\n?</parameter>"),
        _THINK,
    ),
    "glm": (
        {"open_pattern": rf"<tool_call>{_NAME}?", "close": "</tool_call>"}
        | _tags(r"<arg_key>(?P<key>.*?)</arg_key>\s*<arg_value>(?P<value>.*?)</arg_value>"),
        _THINK,
    ),
    "llama3_json": (
        {
            "open_pattern": r'^\s*(<\|python_tag\|>)?(?=\{\s*"(name|type)")',
            "transform": {"function": {"name": "{content.name}", "arguments": "{content.parameters}"}},
        },
        _THINK,
    ),
    "mistral": (
        {
            "open_pattern": rf"\[TOOL_CALLS\]({_NAME}\[ARGS\])?",
            "close_pattern": r"(?=\[TOOL_CALLS\])",
            "transform": _NAMED_OUTSIDE,
        },
        {"open": "[THINK]", "close": "[/THINK]"},
    ),
    "gemma4": (
        {
            "open_pattern": rf"<\|tool_call>(call:{_NAME})?",
            "close": "<tool_call|>",
            "content_args": {"unquoted_keys": True, "string_delims": [['<|"|>', '<|"|>']]},
            "transform": _NAMED_OUTSIDE,
        },
        {"open": "<|channel>thought", "close": "<channel|>"},
    ),
    "harmony": (
        {
            "open_pattern": rf"(<\|channel\|>\w+)? to=functions\.{_NAME}.*?<\|message\|>",
            "transform": _NAMED_OUTSIDE,
        },
        {"open": "<|channel|>analysis<|message|>", "close_pattern": r"<\|end\|>(<\|start\|>assistant)?"},
    ),
}
_FINAL_CHANNEL = "<|channel|>final<|message|>"  # what precedes gpt-oss's answer
_PROBE = {"type": "function", "function": {"name": "probe", "arguments": {"what": "a b"}}}
_PROBE_SCHEMA = {
    "type": "function",
    "function": {
        "name": "probe",
        "description": "?",
        "parameters": {"type": "object", "properties": {"what": {"type": "string", "description": "?"}}},
    },
}


class MalformedCall(Exception):
    """A reply holds a tool call that cannot be read."""


class Format:
    def __init__(self, template: ChatTemplate, name: str | None, stops: list[str]) -> None:
        """`name` is `agent.format`, and `stops` has the texts of the model's stop tokens."""
        self._template, self._stops = template, stops
        self._parser = _named(name, template) if name else self._found()

    def require_tools(self) -> None:
        if not self.written(_PROBE, [_PROBE_SCHEMA], {}):
            raise UserError(
                "the chat template of model.path does not write tool calls. Give one that does as "
                "data.chat_template_kwargs.chat_template, or use agent.fn with a protocol of your own"
            )
        if self._parser is None:
            raise UserError(
                f"the chat template writes tool calls in none of the formats {', '.join(_FORMATS)}. Set "
                "agent.format to a tool-call parser of vLLM's, or to a JSON file with a response_template"
            )

    def parse(self, context: str, reply: str, tools: Schemas) -> Message:
        """The assistant's message. Without reasoning or calls, its content is the reply as it stands."""
        plain = {"role": "assistant", "content": reply}
        if self._parser is None:
            return plain
        try:
            parsed = self._parser(context, reply, tools)
            calls = [_checked(each["function"]) for each in parsed.get("tool_calls") or ()]
        except Exception as error:  # the parsers' errors share no base
            if tools:
                raise MalformedCall(str(error.__cause__ or error).partition("\n")[0][:200]) from None
            return plain
        reasoning = next((parsed[name] for name in REASONING if parsed.get(name)), None)
        if (calls and not tools) or not (calls or reasoning or reply.startswith(_FINAL_CHANNEL)):
            return plain
        message = plain | {"content": (parsed.get("content") or "").removeprefix(_FINAL_CHANNEL)}
        return message | {
            name: each for name, each in [("reasoning_content", reasoning), ("tool_calls", calls)] if each
        }

    def written(self, call: dict[str, Any], tools: Schemas, variables: Variables) -> tuple[str, str] | None:
        """A context, and the reply that makes this call there, if the template writes calls."""
        asked, variables = [{"role": "user", "content": "?"}], {**variables, "tools": tools}
        reply = with_all_spellings(
            {"role": "assistant", "content": "", "tool_calls": [{"id": "a" * 9, **call}]}
        )
        try:
            context = self._template.prompt(asked, variables)
            whole = self._template.render([*asked, reply], variables)
        except UserError:
            return None
        shared = common_length([context, whole])
        if shared < len(context):  # the cue opens or closes the reasoning, which a past reply lacks
            shared = max(context.rfind("<", 0, shared + 1), 0)
        text = whole[shared:]
        for stop in self._stops:
            text = text.partition(stop)[0]
        return (context[:shared], text) if call["function"]["name"] in text else None

    def _found(self) -> Parser | None:
        """The first parser that reads back a call which the template has written."""
        own = getattr(self._template.tokenizer, "response_template", None)
        if own:
            return _with_transformers(own)
        if not (written := self.written(_PROBE, [_PROBE_SCHEMA], {})):
            return None
        for name in _FORMATS:
            self._parser = _built_in(name, self._template)
            try:
                if self.parse(*written, [_PROBE_SCHEMA]).get("tool_calls") == [_PROBE]:
                    return self._parser
            except MalformedCall:
                continue
        return None


def _checked(function: dict[str, Any]) -> dict[str, Any]:
    name, arguments = function["name"], function.get("arguments") or {}
    arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
    if not isinstance(name, str) or not isinstance(arguments, dict):
        raise ValueError("a call needs a name, and an object of arguments")
    if nested_deeper(arguments, MAX_ARGUMENT_DEPTH):
        raise ValueError(f"its arguments are nested more than {MAX_ARGUMENT_DEPTH} levels deep")
    call = {"type": "function", "function": {"name": name, "arguments": arguments}}
    # Python reads NaN and half a character from JSON, which no tokenizer or other reader would take.
    return json.loads(json.dumps(call, ensure_ascii=False, allow_nan=False).encode())


def _named(name: str, template: ChatTemplate) -> Parser:
    if name in _FORMATS:
        return _built_in(name, template)
    if name.endswith(".json"):
        try:
            return _with_transformers(json.loads(Path(name).expanduser().read_bytes()))
        except (OSError, ValueError) as error:
            raise UserError(f"agent.format: cannot use {name} as a response_template: {error}") from None
    if name not in (names := vllm_parser_names()):
        raise UserError(f"agent.format: give a JSON file, or one of {', '.join(sorted({*_FORMATS, *names}))}")
    return lambda context, reply, tools: parse_with_vllm(name, template.tokenizer, reply, tools)


def _built_in(name: str, template: ChatTemplate) -> Parser:
    call, reasoning = _FORMATS[name]
    fields = {"tool_calls": {"content": "json", "repeats": True} | call}
    # To a template that knows no reasoning, such as Qwen2.5's, `<think>` is content like any other.
    if any(word in template.source for word in (reasoning["open"], "</think>", *REASONING)):
        fields["reasoning_content"] = reasoning
    fields["content"] = {"repeats": True, "join": "\n"}
    parse = _with_transformers({"start_anchor_pattern": "^", "fields": fields})
    # Of the context, only reasoning that the cue has opened matters.
    opening = reasoning["open"]
    return lambda context, reply, tools: parse(opening * context.rstrip().endswith(opening), reply, tools)


def _with_transformers(response_template: dict[str, Any]) -> Parser:
    parse = partial(parse_response, response_template=load_response_template(response_template))
    return lambda context, reply, tools: parse(reply, prefix=context, tools=tools)
