"""OpenAI's Chat Completions API."""

import json
import secrets
from collections.abc import Iterator
from typing import Any, ClassVar

from pydantic import BaseModel

from rlhf.agents.endpoint.request import Arguments, Json, Request, outcome
from rlhf.agents.history import Call


class _StreamOptions(BaseModel):
    include_usage: bool | None = None


class CompletionsRequest(Request):
    UNSUPPORTED: ClassVar = {
        "n": (1,),
        "tool_choice": ("auto", "none"),
        "response_format": ({"type": "text"},),
        "logprobs": (False,),
        "logit_bias": ({},),
        "functions": ([],),
    }
    END_OF_STREAM: ClassVar = "data: [DONE]\n\n"

    messages: Any
    tools: Any = None
    tool_choice: Any = None
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    stop: Any = None
    stream_options: _StreamOptions | None = None
    reasoning_effort: str | None = None

    def arguments(self, stored: Json) -> Arguments:
        tools = [] if self.tool_choice == "none" else self.tools
        variables = self.variables(reasoning_effort=self.reasoning_effort or None)
        return Arguments(
            self.messages, tools, self.max_completion_tokens or self.max_tokens, self.stop, variables
        )

    def answer(self, call: Call | None, stored: Json) -> Json:
        reply, read, written = outcome(call)
        message = dict(reply)
        if "reasoning_content" in message:
            message["reasoning"] = message["reasoning_content"]
        if calls := message.get("tool_calls"):
            message["tool_calls"] = list(map(_with_json_arguments, calls))
        reason = "tool_calls" if calls else "length" if not call or call.truncated else "stop"
        return {
            "id": f"chatcmpl-{secrets.token_hex(8)}",
            "object": "chat.completion",
            "created": 0,
            "model": self.model,
            "choices": [{"index": 0, "message": message, "finish_reason": reason}],
            "usage": {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written},
        }

    def events(self, answer: Json) -> Iterator[Json]:
        head = {name: answer[name] for name in ("id", "created", "model")} | {
            "object": "chat.completion.chunk"
        }
        (choice,) = answer["choices"]
        delta = dict(choice["message"])
        if calls := delta.get("tool_calls"):
            delta["tool_calls"] = [call | {"index": index} for index, call in enumerate(calls)]
        yield head | {"choices": [{"index": 0, "delta": delta, "finish_reason": None}]}
        yield head | {"choices": [{"index": 0, "delta": {}, "finish_reason": choice["finish_reason"]}]}
        if self.stream_options and self.stream_options.include_usage:
            yield head | {"choices": [], "usage": answer["usage"]}


def _with_json_arguments(call: Json) -> Json:
    arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
    return call | {"function": call["function"] | {"arguments": arguments}}
