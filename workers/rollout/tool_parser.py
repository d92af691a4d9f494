"""vLLM's parsers of tool calls, by the names of its `--tool-call-parser`. An agent's process uses them."""

import json
from typing import Any


def vllm_parser_names() -> list[str]:
    from vllm.tool_parsers import ToolParserManager

    return ToolParserManager.list_registered()


def parse_with_vllm(name: str, tokenizer: Any, text: str, tools: list[dict[str, Any]]) -> dict[str, Any]:
    """The assistant's message, with each call's arguments as a mapping."""
    from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
    from vllm.tool_parsers import ToolParserManager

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
