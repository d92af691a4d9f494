"""An OpenAI-compatible server on loopback. Each episode has an unguessable path, which ends with it."""

import asyncio
import json
import os
import resource
import secrets
import socket
import threading
from collections.abc import Awaitable, Callable
from typing import Any

from aiohttp import web
from pydantic import BaseModel, ConfigDict, ValidationError

from models.errors import UserError
from rlhf.agents.chat import Chat, EpisodeOver
from rlhf.agents.history import Call

MAX_REQUEST_BYTES = 32 << 20
KEEP_ALIVE_S = 2.0  # httpx gives up after 5 s of silence, and the openai client after 600 s
_CONNECTIONS = 16_384
_REFUSALS = (ValueError, TypeError, RecursionError, UserError, EpisodeOver)
# What a request cannot ask for, with the values that ask for nothing. The run decides how tokens are drawn.
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "n": (1,),
    "tool_choice": ("auto", "none"),
    "response_format": ({"type": "text"},),
    "logprobs": (False,),
    "logit_bias": ({},),
    "functions": ([],),
    "chat_template": (),
}


class _StreamOptions(BaseModel):
    include_usage: bool | None = None


class _Request(BaseModel):
    """`Chat` checks the fields that are typed as `Any`."""

    model_config = ConfigDict(extra="allow")

    messages: Any
    model: str | None = "policy"
    tools: Any = None
    tool_choice: Any = None
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    stop: Any = None
    stream: bool | None = None
    stream_options: _StreamOptions | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    reasoning_effort: str | None = None


def exempt_loopback_from_proxies() -> None:
    """For every HTTP client that this process, or a child of it, makes from now on."""
    listed = os.environ.get("no_proxy") or os.environ.get("NO_PROXY")
    if listed != "*":
        hosts = ",".join(filter(None, [listed, "127.0.0.1", "localhost"]))
        os.environ.update(no_proxy=hosts, NO_PROXY=hosts)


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
        # Both ends of a connection are open files of this process, of which it may usually have 1,024.
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(2 * _CONNECTIONS, hard)), hard))
        listener = socket.create_server(("127.0.0.1", 0), backlog=_CONNECTIONS)
        app = web.Application(client_max_size=MAX_REQUEST_BYTES)
        app.router.add_route("*", "/{episode}/v1/{route:.*}", self._handle)

        def serve() -> None:
            # A request that its client gives up, and may send again, is cancelled and so not trained on.
            options: dict[str, Any] = {"handle_signals": False, "handler_cancellation": True, "print": None}
            loop = asyncio.new_event_loop()
            web.run_app(app, sock=listener, backlog=_CONNECTIONS, loop=loop, access_log=None, **options)

        threading.Thread(target=serve, daemon=True).start()
        return listener.getsockname()[1]

    async def _handle(self, request: web.Request) -> web.StreamResponse:
        chat, route = self._chats.get(request.match_info["episode"]), request.match_info["route"].strip("/")
        if chat is None:
            return _refusal(404, "there is no such episode, or it has ended")
        if route == "models":
            model = {"id": "policy", "object": "model", "created": 0, "owned_by": "rlhf"}
            return web.json_response({"object": "list", "data": [model]})
        if (request.method, route) != ("POST", "chat/completions"):
            return _refusal(404, "only chat/completions is served; tell the client to use that API")
        try:
            body = await _body_of(request)
            await self._require_free_loop(chat)
        except _REFUSALS as error:
            return _refusal(400, str(error))
        reply = asyncio.create_task(_reply(chat, body))
        try:
            return await _respond(request, body, reply)
        finally:
            reply.cancel()


async def _body_of(request: web.Request) -> _Request:
    try:
        body = _Request.model_validate(json.loads(await request.read()))
    except web.HTTPRequestEntityTooLarge:
        raise ValueError(f"the request has more than {MAX_REQUEST_BYTES >> 20} MiB") from None
    except ValidationError as error:
        first = error.errors(include_input=False)[0]
        raise ValueError(f"{'.'.join(map(str, first['loc'])) or 'the request'}: {first['msg']}") from None
    for name, harmless in _UNSUPPORTED.items():
        if (value := getattr(body, name, None)) not in (None, *harmless):
            raise ValueError(f"{name}={value!r:.60} is not supported in training")
    return body


async def _reply(chat: Chat, body: _Request) -> Call | str | None:
    """The reply, or why there is none."""
    tools = [] if body.tool_choice == "none" else body.tools
    variables = {"reasoning_effort": body.reasoning_effort} if body.reasoning_effort else {}
    variables |= body.chat_template_kwargs or {}
    limit = body.max_completion_tokens or body.max_tokens
    try:
        return await chat.call(body.messages, tools, limit, body.stop, variables)
    except _REFUSALS as error:
        return str(error)


async def _respond(
    request: web.Request, body: _Request, task: asyncio.Task[Call | str | None]
) -> web.StreamResponse:
    """While the reply is sampled or paused, the client gets what JSON or an event stream ignores."""
    await asyncio.wait([task], timeout=KEEP_ALIVE_S)
    if task.done() and isinstance(reason := task.result(), str):
        return _refusal(400, reason)
    kind = "text/event-stream" if body.stream else "application/json"
    response = web.StreamResponse(headers={"Content-Type": kind})
    await response.prepare(request)
    while not task.done():
        await response.write(b":\n" if body.stream else b" ")
        await asyncio.wait([task], timeout=KEEP_ALIVE_S)
    reply = task.result()
    parts = list(map(json.dumps, [_error(reply)] if isinstance(reply, str) else _parts(reply, body)))
    text = "".join(f"data: {part}\n\n" for part in [*parts, "[DONE]"]) if body.stream else parts[0]
    await response.write_eof(text.encode())
    return response


def _parts(call: Call | None, body: _Request) -> list[dict[str, Any]]:
    """The completion, or the chunks of a stream, which are cut from the finished reply."""
    message = dict(call.reply) if call else {"role": "assistant", "content": ""}
    if "reasoning_content" in message:
        message["reasoning"] = message["reasoning_content"]
    if calls := message.get("tool_calls"):
        message["tool_calls"] = list(map(_with_json_arguments, calls))
    reason = "tool_calls" if calls else "length" if not call or call.truncated else "stop"
    read, written = (len(call.turn.context), len(call.turn.sampled)) if call else (0, 0)
    usage = {"prompt_tokens": read, "completion_tokens": written}
    usage["total_tokens"] = sum(usage.values())
    head = {"id": f"chatcmpl-{secrets.token_hex(8)}", "created": 0, "model": body.model}
    if not body.stream:
        choice = {"index": 0, "message": message, "finish_reason": reason}
        return [head | {"object": "chat.completion", "choices": [choice], "usage": usage}]
    if calls:
        message["tool_calls"] = [call | {"index": index} for index, call in enumerate(message["tool_calls"])]
    chunks: list[dict[str, Any]] = [
        {"choices": [{"index": 0, "delta": message, "finish_reason": None}]},
        {"choices": [{"index": 0, "delta": {}, "finish_reason": reason}]},
    ]
    if body.stream_options and body.stream_options.include_usage:
        chunks.append({"choices": [], "usage": usage})
    return [head | {"object": "chat.completion.chunk"} | chunk for chunk in chunks]


def _with_json_arguments(call: dict[str, Any]) -> dict[str, Any]:
    arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
    return call | {"function": call["function"] | {"arguments": arguments}}


def _error(text: str) -> dict[str, Any]:
    return {"error": {"message": text, "type": "invalid_request_error"}}


def _refusal(status: int, text: str) -> web.Response:
    return web.json_response(_error(text), status=status)
