"""An OpenAI-compatible server on loopback. Each episode has an unguessable path, which ends with it."""

import asyncio
import json
import secrets
import socket
import threading
from collections.abc import Awaitable, Callable
from typing import Any

from aiohttp import web

from models.errors import UserError
from rlhf.agents.chat import Chat, EpisodeOver, Reply

MAX_REQUEST_BYTES = 32 << 20
# What a request cannot ask for, with the values that ask for nothing. The run decides how tokens are drawn.
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "n": (1,),
    "tool_choice": ("auto", "none"),
    "response_format": ({"type": "text"},),
    "logprobs": (False,),
    "logit_bias": ({},),
    "functions": ([],),
}


class Endpoint:
    """It runs in a thread of its own, so that a blocking client on the agents' event loop is served."""

    def __init__(self, require_free_loop: Callable[[Chat], Awaitable[None]]) -> None:
        self._require_free_loop = require_free_loop
        self._chats: dict[str, Chat] = {}
        self._paths: dict[Chat, str] = {}
        self._port: int | None = None
        self._lock = threading.Lock()

    def url_for(self, chat: Chat) -> str:
        with self._lock:
            self._port = self._port or self._start()
            self._chats[path := self._paths.setdefault(chat, secrets.token_hex(16))] = chat
        return f"http://127.0.0.1:{self._port}/{path}/v1"

    def end(self, chat: Chat) -> None:
        self._chats.pop(self._paths.pop(chat, ""), None)

    def _start(self) -> int:
        listener = socket.create_server(("127.0.0.1", 0), backlog=4096)
        app = web.Application(client_max_size=MAX_REQUEST_BYTES)
        app.router.add_route("*", "/{episode}/v1/{route:.*}", self._handle)

        def serve() -> None:
            # A request that its client gives up, and may send again, is cancelled and so not trained on.
            options: dict[str, Any] = {"handle_signals": False, "handler_cancellation": True, "print": None}
            web.run_app(app, sock=listener, loop=asyncio.new_event_loop(), access_log=None, **options)

        threading.Thread(target=serve, daemon=True).start()
        return listener.getsockname()[1]

    async def _handle(self, request: web.Request) -> web.Response:
        chat, route = self._chats.get(request.match_info["episode"]), request.match_info["route"].strip("/")
        if chat is None:
            return _error(404, "there is no such episode, or it has ended")
        if route == "models":
            model = {"id": "policy", "object": "model", "created": 0, "owned_by": "rlhf"}
            return web.json_response({"object": "list", "data": [model]})
        if (request.method, route) != ("POST", "chat/completions"):
            return _error(404, "only chat/completions is served; tell the client to use that API")
        try:
            body = await request.json()
            for name, harmless in _UNSUPPORTED.items():
                if body.get(name) not in (None, *harmless):
                    raise ValueError(f"{name}={body[name]!r:.60} is not supported in training")
            tools = [] if body.get("tool_choice") == "none" else body.get("tools")
            limit = body.get("max_completion_tokens") or body.get("max_tokens")
            await self._require_free_loop(chat)
            reply = await chat.reply(body.get("messages"), tools, limit, body.get("stop"))
        except (ValueError, TypeError, AttributeError, RecursionError, UserError, EpisodeOver) as error:
            return _error(400, str(error))
        return _response(reply, body)


def _response(reply: Reply, request: dict[str, Any]) -> web.Response:
    message = dict(reply.message)
    if "reasoning_content" in message:
        message["reasoning"] = message["reasoning_content"]
    if calls := message.get("tool_calls"):
        message["tool_calls"] = list(map(_with_json_arguments, calls))
    reason = "tool_calls" if calls else "length" if reply.truncated else "stop"
    usage = {"prompt_tokens": reply.prompt_tokens, "completion_tokens": reply.tokens}
    usage["total_tokens"] = sum(usage.values())
    head = {"id": f"chatcmpl-{secrets.token_hex(8)}", "created": 0, "model": request.get("model", "policy")}
    if not request.get("stream"):
        choice = {"index": 0, "message": message, "finish_reason": reason}
        return web.json_response(head | {"object": "chat.completion", "choices": [choice], "usage": usage})
    # The stream is cut from the finished reply.
    if calls:
        message["tool_calls"] = [call | {"index": index} for index, call in enumerate(message["tool_calls"])]
    chunks: list[dict[str, Any]] = [
        {"choices": [{"index": 0, "delta": message, "finish_reason": None}]},
        {"choices": [{"index": 0, "delta": {}, "finish_reason": reason}]},
    ]
    if (request.get("stream_options") or {}).get("include_usage"):
        chunks.append({"choices": [], "usage": usage})
    events = [json.dumps(head | {"object": "chat.completion.chunk"} | chunk) for chunk in chunks]
    text = "".join(f"data: {event}\n\n" for event in [*events, "[DONE]"])
    return web.Response(text=text, content_type="text/event-stream")


def _with_json_arguments(call: dict[str, Any]) -> dict[str, Any]:
    arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
    return call | {"function": call["function"] | {"arguments": arguments}}


def _error(status: int, text: str) -> web.Response:
    return web.json_response({"error": {"message": text, "type": "invalid_request_error"}}, status=status)
