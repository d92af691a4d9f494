"""vLLM's parsers of tool calls, by the names of its `--tool-call-parser`. An agent's process uses them."""

import json
from collections.abc import Callable
from functools import partial
from typing import Any


def vllm_parser_names() -> list[str]:
    from workers.vllm_internals import ToolParserManager

    return ToolParserManager.list_registered()


def vllm_parser(name: str, tokenizer: Any) -> Callable[[str, list[dict[str, Any]]], dict[str, Any]]:
    """A function from a reply and the tools to a message. The tokenizer may be a stand-in for a fast one."""
    from transformers import PreTrainedTokenizerFast

    whole = PreTrainedTokenizerFast(
        tokenizer_object=tokenizer.backend_tokenizer, **tokenizer.special_tokens_map
    )
    return partial(_parse, name, whole)


def _parse(name: str, tokenizer: Any, text: str, tools: list[dict[str, Any]]) -> dict[str, Any]:
    """The assistant's message, with each call's arguments as a mapping."""
    from workers.vllm_internals import ChatCompletionRequest, ToolParserManager

    request = ChatCompletionRequest(messages=[], tools=tools or None)
    found = ToolParserManager.get_tool_parser(name)(tokenizer, request.tools).extract_tool_calls(
        text, request
    )
    calls = [
        {
            "id": call.id if call.id in text else None,  # any other is random
            "function": {"name": call.function.name, "arguments": json.loads(call.function.arguments)},
        }
        for call in found.tool_calls
    ]
    return {"content": found.content or "", "tool_calls": calls}
