"""Reading tool calls and reasoning out of a model's reply, with transformers' parser or one of vLLM's."""

import json
import re
from collections.abc import Callable
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from models.errors import UserError
from rlhf.chat.arguments import typed
from rlhf.chat.messages import REASONING, REASONING_TAGS, Message, function_schema
from rlhf.chat.plain import nested_deeper
from rlhf.chat.replies import reply_text
from rlhf.chat.template import ANSWER, QUESTION, ChatTemplate, Variables, calling
from workers.rollout.tool_parser import vllm_parser, vllm_parser_names

type Schemas = list[dict[str, Any]]  # OpenAI's, one for each tool
type Parser = Callable[[str, str, Schemas], Message]  # from a context's text, the reply's and the tools

MAX_ARGUMENT_DEPTH = 64
_NAME = r"(?P<name>[\w.:-]+)"
_NAMED_OUTSIDE = {"function": {"name": "{name}", "arguments": "{content}"}}
_THINK = {"open": "<think>", "close": "</think>"}


def _tags(pattern: str) -> dict[str, Any]:
    return {"content": "xml-inline", "content_args": {"tag_pattern": pattern}, "transform": _NAMED_OUTSIDE}


# Each format's tool call, as a field of transformers' `response_template`.
_FORMATS: dict[str, dict[str, Any]] = {
    "hermes": {"open": "<tool_call>", "close": "</tool_call>", "transform": {"function": "{content}"}},
    "qwen3_xml": {"open_pattern": rf"<tool_call>\s*(<function={_NAME}>)?", "close": "</tool_call>"}
    | _tags(r"<parameter=(?P<key>[^>]+)>\n?(?P<value>.*?)\n?</parameter>"),
    "glm": {"open_pattern": rf"<tool_call>{_NAME}?", "close": "</tool_call>"}
    | _tags(r"<arg_key>(?P<key>.*?)</arg_key>\s*<arg_value>(?P<value>.*?)</arg_value>"),
    "llama3_json": {
        "open_pattern": r'^\s*(<\|python_tag\|>|(?=[\s\S]*"(parameters|arguments)"))(?=\{\s*"(name|type)")',
        "transform": {"function": {"name": "{content.name}", "arguments": "{content.parameters}"}},
    },
    "mistral": {
        "open_pattern": rf"\[TOOL_CALLS\]({_NAME}(\[CALL_ID\]\w*)?\[ARGS\])?",
        "close_pattern": r"(?=\[TOOL_CALLS\])",
        "transform": _NAMED_OUTSIDE,
    },
    "mistral_nemo": {"open": "[TOOL_CALLS]"},
    "gemma4": {
        "open_pattern": rf"<\|tool_call>(call:{_NAME})?",
        "close": "<tool_call|>",
        "content_args": {"unquoted_keys": True, "string_delims": [['<|"|>', '<|"|>']]},
        "transform": _NAMED_OUTSIDE,
    },
    "kimi_k2": {
        "open_pattern": r"(<\|tool_calls_section_begin\|>\s*)?<\|tool_call_begin\|>\s*"
        rf"((?P<id>(functions\.)?{_NAME}:\d+)\s*<\|tool_call_argument_begin\|>)?",
        "close_pattern": r"<\|tool_call_end\|>(\s*<\|tool_calls_section_end\|>)?",
        "transform": _NAMED_OUTSIDE | {"id": "{id}"},
    },
    "harmony": {
        "open_pattern": rf"(<\|channel\|>\w+)? to=functions\.{_NAME}.*?<\|message\|>",
        "transform": _NAMED_OUTSIDE,
    },
}
# The field of the reasoning, where that is not `_THINK`.
_OTHER_REASONING = {
    "mistral": {"open": "[THINK]", "close": "[/THINK]"},
    "mistral_nemo": {"open": "[THINK]", "close": "[/THINK]"},
    "gemma4": {"open": "<|channel>thought", "close": "<channel|>"},
    "harmony": {
        "open": "<|channel|>analysis<|message|>",
        "close_pattern": r"<\|end\|>(<\|start\|>assistant)?",
    },
}
_FINAL_CHANNEL = "<|channel|>final<|message|>"  # what precedes gpt-oss's answer
_COMMENTARY = re.compile(r"<\|channel\|>commentary<\|message\|>|<\|end\|>|<\|start\|>assistant")
_MISTRAL_ID = "[a-zA-Z0-9]{9}"  # its templates refuse any other
_PROBE = {"name": "probe", "arguments": {"what": "a b"}}
_PROBE_PARAMETERS = {"type": "object", "properties": {"what": {"type": "string", "description": "?"}}}
_PROBE_SCHEMA = function_schema("probe", "?", _PROBE_PARAMETERS)


class Format:
    def __init__(self, template: ChatTemplate, name: str | None, stops: list[str]) -> None:
        """`name` is `agent.format`, and `stops` has the texts of the model's stop tokens."""
        self._template, self._stops = template, stops
        if name:
            self._parser = _named(name, template)

    def require_tools(self) -> None:
        if not self._probed:
            raise UserError(
                "the chat template of model.path does not write tool calls. Give one that does as "
                "data.chat_template_kwargs.chat_template, or use agent.fn with a protocol of your own"
            )
        if self._parser is None:
            raise UserError(
                f"the chat template writes tool calls in none of the formats {', '.join(_FORMATS)}. Set "
                "agent.format to a tool-call parser of vLLM's, or to a JSON file with a response_template"
            )

    def require_shown_tools(self) -> None:
        """For a loop that tells the model of its tools in no other way."""
        self.require_tools()
        if self._probed and "probe" not in self._probed[0]:
            raise UserError(
                "the chat template of model.path does not show the model its tools. Give one that does as "
                "data.chat_template_kwargs.chat_template, or describe them yourself with agent.fn"
            )

    @cached_property
    def _probed(self) -> tuple[str, str] | None:
        return self.written(_PROBE, [_PROBE_SCHEMA], {})

    @cached_property
    def error_role(self) -> str:
        """Who answers a malformed call. Some templates refuse or drop a result that follows no call."""
        text = self._template.tried([QUESTION, ANSWER, {"role": "tool", "content": "probe"}])
        return "tool" if "probe" in text else "user"

    def parse(self, context: str, reply: str, tools: Schemas) -> tuple[Message, str | None]:
        """The assistant's message, and why a tool call in the reply cannot be read, if one cannot.

        Without reasoning or calls, or with such a call, its content is the reply as it stands.
        """
        if self._parser is None:
            return {"role": "assistant", "content": reply}, None
        return _parse(self._parser, context, reply, tools)

    def written(self, call: dict[str, Any], tools: Schemas, variables: Variables) -> tuple[str, str] | None:
        """A context, and the reply that calls a `name` with `arguments`, if the template writes calls."""
        messages = [QUESTION, calling(call["name"], arguments=call["arguments"])]
        variables = {**variables, "tools": tools}
        try:
            context = self._template.prompt([QUESTION], variables)
            whole = self._template.render(messages, variables)
            text = self.up_to_stop(reply_text(messages, context, whole, self._template, variables))
        except UserError:
            return None
        return (context, text) if call["name"] in text else None

    def up_to_stop(self, text: str) -> str:
        """The text before the first of the model's stop tokens."""
        return text[: min((text.index(stop) for stop in self._stops if stop in text), default=None)]

    @cached_property
    def _parser(self) -> Parser | None:
        """The tokenizer's own, or else the first that reads back a call which the template has written."""
        if own := getattr(self._template.tokenizer, "response_template", None):
            return _with_transformers(own)
        if not self._probed:
            return None
        for parser in (_built_in(name, self._template) for name in _FORMATS):
            message, _ = _parse(parser, *self._probed, [_PROBE_SCHEMA])
            if [call["function"] for call in message.get("tool_calls", ())] == [_PROBE]:
                return parser
        return None


def _parse(parser: Parser, context: str, reply: str, tools: Schemas) -> tuple[Message, str | None]:
    plain = {"role": "assistant", "content": reply}
    try:
        parsed = parser(context, reply, tools)
        calls = [_checked(each, tools) for each in parsed.get("tool_calls") or ()]
    except Exception as error:  # the parsers' errors share no base
        reason = str(error.__cause__ or error).partition("\n")[0][:200]
        return plain, reason if tools else None
    reasoning = next((parsed[name] for name in REASONING if parsed.get(name)), None)
    content = parsed.get("content") or ""
    has_reasoned = reasoning or any(tag in reply and tag not in content for tag in REASONING_TAGS.values())
    if (calls and not tools) or not (calls or has_reasoned or reply.startswith(_FINAL_CHANNEL)):
        return plain, None
    parts = {"reasoning_content": reasoning, "tool_calls": calls}
    message = plain | {"content": content.removeprefix(_FINAL_CHANNEL)}
    return message | {name: part for name, part in parts.items() if part}, None


def _checked(given: dict[str, Any], tools: Schemas) -> dict[str, Any]:
    """The call in OpenAI's form. It has an id only if the model has written one."""
    function = given["function"]
    name, arguments = function["name"], function.get("arguments") or {}
    arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
    if not isinstance(name, str) or not isinstance(arguments, dict):
        raise ValueError("a call needs a name, and an object of arguments")
    schemas = (tool.get("function", tool) for tool in tools)
    schema: dict[str, Any] = next((each for each in schemas if each.get("name") == name), {})
    arguments = typed(arguments, schema.get("parameters") or {})
    if nested_deeper(arguments, MAX_ARGUMENT_DEPTH):
        raise ValueError(f"its arguments are nested more than {MAX_ARGUMENT_DEPTH} levels deep")
    call = {"type": "function", "function": {"name": name, "arguments": arguments}}
    call |= {"id": given["id"]} if given.get("id") else {}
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
    return partial(_with_vllm, vllm_parser(name, template.tokenizer), _knows_reasoning(template, "<think>"))


def _with_vllm(
    parse: Callable[..., Message], may_reason: bool, context: str, reply: str, tools: Schemas
) -> Message:
    """vLLM's parsers of calls expect the reasoning to have been taken off."""
    opening, reasoning = _THINK["open"], ""
    if may_reason and (context.rstrip().endswith(opening) or reply.lstrip().startswith(opening)):
        reasoning, _, reply = reply.lstrip().removeprefix(opening).partition(_THINK["close"])
    parsed = parse(reply, tools)
    return parsed | {"content": parsed["content"].strip(), "reasoning_content": reasoning.strip()}


def _knows_reasoning(template: ChatTemplate, opening: str) -> bool:
    """To a template that knows none, such as Qwen2.5's, `<think>` is content like any other."""
    return any(word in template.source for word in (opening, "</think>", *REASONING))


def _built_in(name: str, template: ChatTemplate) -> Parser:
    call, reasoning = _FORMATS[name], _OTHER_REASONING.get(name, _THINK)
    fields: dict[str, Any] = {"tool_calls": {"content": "json", "repeats": True} | call}
    if _knows_reasoning(template, reasoning["open"]):
        fields["reasoning_content"] = reasoning
    fields["content"] = {"repeats": True, "join": "\n"}
    parse = _with_transformers({"start_anchor_pattern": "^", "fields": fields})
    opening = reasoning["open"]

    def parse_reply(context: str, reply: str, tools: Schemas) -> Message:
        # Of the context, only reasoning that the cue has opened matters.
        parsed = parse(opening * context.rstrip().endswith(opening), reply, tools)
        parsed["content"] = parsed.get("content", "").strip()  # its empty parts have left line breaks
        if name not in _FINISHES or not parsed.get("tool_calls"):
            return parsed
        answer = reply.replace(parsed.get("reasoning_content") or "", "", 1)
        return _FINISHES[name](parsed, answer)

    return parse_reply


def _with_transformers(response_template: dict[str, Any]) -> Parser:
    """It is not told the tools, by which transformers 5.17 would make `"None"` null even for a text."""
    from transformers.utils.chat_parsing import parse_response  # a reward function's process does without
    from transformers.utils.chat_parsing.response_templates import load_response_template

    parse = partial(parse_response, response_template=load_response_template(response_template))
    return lambda context, reply, tools: parse(reply, prefix=context)


def _with_every_tag(call_tags: list[str], argument_tags: list[str], parsed: Message, answer: str) -> Message:
    """The parser skips what it cannot match, and the tool would then run with other arguments."""
    calls = parsed["tool_calls"]
    arguments = sum(len(call["function"]["arguments"] or ()) for call in calls)
    expected = dict.fromkeys(call_tags, len(calls)) | dict.fromkeys(argument_tags, arguments)
    if any(answer.count(tag) != times for tag, times in expected.items()):
        raise ValueError("a tag is not closed, or stands twice in one call")
    return parsed


def _with_written_ids(parsed: Message, answer: str) -> Message:
    calls, ids = parsed["tool_calls"], re.findall(rf"\[CALL_ID\]({_MISTRAL_ID})\[ARGS\]", answer)
    if len(ids) != len(calls):
        return parsed
    return parsed | {"tool_calls": [call | {"id": own} for call, own in zip(calls, ids, strict=True)]}


def _from_lists(parsed: Message, answer: str) -> Message:
    functions = [function for listed in parsed["tool_calls"] for function in listed]
    ids = [each["id"] if re.fullmatch(_MISTRAL_ID, str(each.get("id"))) else None for each in functions]
    return parsed | {
        "tool_calls": [{"id": own, "function": x} for x, own in zip(functions, ids, strict=True)]
    }


def _without_channels(parsed: Message, answer: str) -> Message:
    return parsed | {"content": _COMMENTARY.sub("", parsed.get("content") or "").strip()}


# What a `response_template` cannot say. Each gets a message with calls, and the reply without its reasoning.
_FINISHES: dict[str, Callable[[Message, str], Message]] = {
    "qwen3_xml": partial(_with_every_tag, ["<function=", "</function>"], ["<parameter="]),
    "glm": partial(_with_every_tag, ["</tool_call>"], ["<arg_key>", "<arg_value>"]),
    "mistral": _with_written_ids,
    "mistral_nemo": _from_lists,
    "harmony": _without_channels,
}
