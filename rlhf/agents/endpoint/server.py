"""The HTTP server, on loopback. Each episode has an unguessable path, which ends with it."""

import asyncio
import hashlib
import json
import os
import re
import resource
import secrets
import socket
import threading
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from functools import cached_property
from typing import Any

from aiohttp import web

from models.errors import UserError
from rlhf.agents.chat import Chat, EpisodeOver, Sample
from rlhf.agents.endpoint.completions import CompletionsRequest
from rlhf.agents.endpoint.messages import MessagesRequest
from rlhf.agents.endpoint.request import Arguments, Json, Request
from rlhf.agents.endpoint.responses import ResponsesRequest
from rlhf.agents.episodes import Setup, Task
from rlhf.agents.history import Call
from rlhf.chat.renderer import Renderer

MAX_REQUEST_BYTES = 32 << 20
KEEP_ALIVE_S = 2.0  # httpx gives up after 5 s of silence, and the openai client after 600 s
_CONNECTIONS = 16_384
_REFUSALS = (ValueError, TypeError, RecursionError, UserError, EpisodeOver)
# Anthropic's client adds a `/v1` of its own to the base URL.
_PATH = re.compile(r"(/(?P<secret>[0-9a-f]{32}))?(/v1)*/*(?P<route>.*?)/?", re.DOTALL)
_SAMPLING: dict[str, type[Request]] = {
    "chat/completions": CompletionsRequest,
    "responses": ResponsesRequest,
    "messages": MessagesRequest,
}
_COUNTING: dict[str, type[Request]] = {
    "responses/input_tokens": ResponsesRequest,
    "messages/count_tokens": MessagesRequest,
}
_MODEL = {"id": "policy", "object": "model", "type": "model", "created": 0, "owned_by": "rlhf"}

type Sampling = asyncio.Task[Call | str | None]  # with why there is no reply, if it was refused


def keep_clients_local() -> None:
    """From now on, clients here and in child processes use no proxy for loopback, and send no traces."""
    os.environ.setdefault("OPENAI_AGENTS_DISABLE_TRACING", "1")  # the Agents SDK would send OpenAI every run
    listed = os.environ.get("no_proxy") or os.environ.get("NO_PROXY")
    if listed != "*":
        hosts = ",".join(filter(None, [listed, "127.0.0.1", "localhost"]))
        os.environ.update(no_proxy=hosts, NO_PROXY=hosts)


class ServedChat(Chat):
    """An episode's model, which the endpoint also offers over HTTP until it is closed."""

    def __init__(
        self, renderer: Renderer, setup: Setup, task: Task, sample: Sample, endpoint: "Endpoint"
    ) -> None:
        super().__init__(renderer, setup, task, sample)
        self._endpoint, self._secret = endpoint, secrets.token_hex(16)
        self.stored: Json = {}  # see `Request.arguments`
        self.ended: dict[bytes, Sampling] = {}  # the last for each request's digest
        endpoint.chats[self._secret] = self

    @property
    def base_url(self) -> str:
        """An endpoint on loopback for OpenAI's and Anthropic's clients, for this episode alone."""
        return self._endpoint.url_for(self._secret)

    def serve_on(self, listener: socket.socket) -> AbstractAsyncContextManager[None]:
        """Within this block, a listening socket serves this episode and no other, at `/v1`."""
        return self._endpoint.serve_on(self._secret, listener)

    def close(self) -> None:
        super().close()
        self._endpoint.chats.pop(self._secret, None)


class Endpoint:
    """It runs in a thread of its own, so that a blocking client on the agents' event loop is served."""

    def __init__(self, require_free_loop: Callable[[Chat], Awaitable[None]]) -> None:
        self._require_free_loop = require_free_loop
        self.chats: dict[str, ServedChat] = {}  # by the secret in its path
        self._lock = threading.Lock()

    def url_for(self, secret: str) -> str:
        with self._lock:
            return f"http://127.0.0.1:{self._port}/{secret}/v1"

    @asynccontextmanager
    async def serve_on(self, secret: str, listener: socket.socket) -> AsyncIterator[None]:
        """Within this block, serve this episode alone on a listening socket, which is then closed."""
        with self._lock:
            serving = asyncio.run_coroutine_threadsafe(self._listen(listener, secret), self._loop)
        stop = await asyncio.wrap_future(serving)
        try:
            yield
        finally:
            await asyncio.shield(asyncio.wrap_future(asyncio.run_coroutine_threadsafe(stop(), self._loop)))

    @cached_property
    def _loop(self) -> asyncio.AbstractEventLoop:
        # Both ends of a connection are open files of this process, of which it may usually have 1,024.
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(2 * _CONNECTIONS, hard)), hard))
        loop = asyncio.new_event_loop()
        threading.Thread(target=loop.run_forever, daemon=True).start()
        return loop

    @cached_property
    def _port(self) -> int:
        listener = socket.create_server(("127.0.0.1", 0), backlog=_CONNECTIONS)
        asyncio.run_coroutine_threadsafe(self._listen(listener, None), self._loop)
        return listener.getsockname()[1]

    async def _listen(
        self, listener: socket.socket, only: str | None
    ) -> Callable[[], Coroutine[Any, Any, None]]:
        """Serve the episode with the secret `only`, or else each under its own. Returns how to stop."""

        async def handle(http: web.BaseRequest) -> web.StreamResponse:
            path = _PATH.fullmatch(http.path)
            assert path
            secret = path["secret"] or only
            chat = self.chats.get(secret or "") if only in (None, secret) else None
            return await self._handle(http.clone(client_max_size=MAX_REQUEST_BYTES), chat, path["route"])

        async def stop() -> None:
            accepting.close()
            server.pre_shutdown()
            await server.shutdown(timeout=0.01)

        # A request that its client gives up is cancelled, and is not trained on unless it is sent again.
        server = web.Server(handle, handler_cancellation=True, access_log=None)
        accepting = await self._loop.create_server(server, sock=listener, backlog=_CONNECTIONS)
        return stop

    async def _handle(self, http: web.BaseRequest, chat: ServedChat | None, route: str) -> web.StreamResponse:
        api = (_SAMPLING | _COUNTING).get(route)
        dialect = api or (MessagesRequest if "anthropic-version" in http.headers else Request)
        if chat is None:
            return _refusal(dialect, 404, "there is no such episode, or it has ended")
        if route == "models":
            return web.json_response({"object": "list", "data": [_MODEL], "has_more": False})
        if http.method != "POST" or not api:
            return _refusal(
                dialect, 404, f"only a POST to one of {', '.join(_SAMPLING | _COUNTING)} is served"
            )
        try:
            request = api.of(json.loads(body := await http.read()))
            arguments = request.arguments(chat.stored)
            if route in _COUNTING:
                tokens = chat.count_tokens(
                    arguments.messages, arguments.tools, arguments.chat_template_kwargs
                )
                return web.json_response({"object": "response.input_tokens", "input_tokens": tokens})
            await self._require_free_loop(chat)
        except web.HTTPRequestEntityTooLarge:
            return _refusal(api, 400, f"the request has more than {MAX_REQUEST_BYTES >> 20} MiB")
        except _REFUSALS as error:
            return _refusal(api, 400, str(error))
        # The official clients mark a request that they send again. If its answer was lost, it gets the same.
        digest, is_retry = (
            hashlib.sha256(body).digest(),
            http.headers.get("x-stainless-retry-count", "0") != "0",
        )
        sampling = chat.ended.get(digest) if is_retry else None
        if not sampling or sampling.cancelling():
            sampling = asyncio.create_task(_sample(chat, arguments))
        try:
            return await _respond(http, request, sampling, chat.stored)
        finally:
            sampling.cancel()
            chat.ended[digest] = sampling


async def _sample(chat: Chat, arguments: Arguments) -> Call | str | None:
    try:
        return await chat.call(*arguments)
    except _REFUSALS as error:
        return str(error)


async def _respond(
    http: web.BaseRequest, request: Request, sampling: Sampling, stored: Json
) -> web.StreamResponse:
    """While the reply is sampled or paused, the client gets heartbeats, or spaces before its JSON."""
    await asyncio.wait([sampling], timeout=KEEP_ALIVE_S)
    if sampling.done() and isinstance(reason := sampling.result(), str):
        return _refusal(type(request), 400, reason)
    kind = "text/event-stream" if request.stream else "application/json"
    response = web.StreamResponse(headers={"Content-Type": kind})
    await response.prepare(http)
    while True:
        await response.write(_event(request.heartbeat()).encode() if request.stream else b" ")
        if (await asyncio.wait([sampling], timeout=KEEP_ALIVE_S))[0]:
            break
    call = sampling.result()
    answer = request.error(call, 400) if isinstance(call, str) else request.answer(call, stored)
    if request.stream:
        events = [answer] if isinstance(call, str) else request.events(answer)
        await response.write_eof(("".join(map(_event, events)) + request.END_OF_STREAM).encode())
    else:
        await response.write_eof(json.dumps(answer).encode())
    return response


def _event(data: Json | None) -> str:
    """A server-sent event, or a comment."""
    if data is None:
        return ":\n"
    name = f"event: {data['type']}\n" if "type" in data else ""
    return f"{name}data: {json.dumps(data)}\n\n"


def _refusal(api: type[Request], status: int, text: str) -> web.Response:
    return web.json_response(api.error(text, status), status=status)
