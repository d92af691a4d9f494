"""An OpenEnv server as the environment. Each episode has a WebSocket, which is a session there."""

import asyncio
import base64
import json
import ssl
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import httpx
from pydantic import BaseModel, ValidationError
from pydantic_core import from_json
from websockets.asyncio.client import ClientConnection, connect
from websockets.exceptions import ConnectionClosed, InvalidStatus, WebSocketException

from models.errors import UserError
from rlhf.agents.environments.base import Environment, InvalidAction
from rlhf.agents.environments.openenv import BOOKKEEPING, read_step
from rlhf.agents.episodes import Setup, StateLost
from rlhf.agents.timeouts import Timeout
from rlhf.agents.tools.base import Tool, ToolContext
from rlhf.chat.images import has_image
from rlhf.chat.messages import Output, function_schema
from rlhf.data.columns import Row
from rlhf.plugins.outages import FIRST_PAUSE_S, Unavailable
from rlhf.rewards.remote import LOOPBACK, MAX_REPLY_BYTES
from rlhf.secrets import learn, redacted

_CLOSE_S = 2


class OpenEnvServer:
    """Uses the environment's proxies, except for loopback, and follows no redirect."""

    def __init__(self, address: str, setup: Setup) -> None:
        if setup.live_rewards:
            raise UserError("reward.fn takes `environments`, but those of agent.env are on a server")
        try:
            url = httpx.URL(address)
        except httpx.InvalidURL:  # its text may quote a password
            url = httpx.URL()
        if not url.host:
            raise UserError("agent.env: the URL is malformed; write it as http://HOST:PORT")
        login = base64.b64encode(f"{url.username}:{url.password}".encode()).decode()
        self._headers = {"Authorization": f"Basic {login}"} if url.userinfo else {}
        learn({"url": address, "headers": self._headers})
        self._url, self._setup = url.copy_with(userinfo=b"", fragment=None), setup
        self._name = f"agent.env: {url.scheme}://{url.netloc.decode()}"  # the rest may be secret
        self._certificates, self._is_remote = ssl.create_default_context(), not LOOPBACK.fullmatch(url.host)
        self._queue = asyncio.Lock()  # of the episodes that wait for a full server
        self._sessions, self._freed_at = 0, 0.0
        if address not in setup.server_schemas:
            setup.server_schemas[address] = [self._action_schema()]
        (self._action,) = setup.server_schemas[address]

    @asynccontextmanager
    async def open(self, row: Row, seed: int, timeout: Timeout) -> AsyncIterator[Environment]:
        session = await self._connect(timeout) or await self._connect_once_free(timeout)
        self._sessions += 1
        try:
            environment = _ServedEnvironment(session, timeout, action=self._action)
            try:
                await environment.begin({"seed": seed, **row})
            except (_Refusal, TimeoutError) as error:
                raise StateLost(f"{self._name} does not start an episode: {error}") from None
            yield environment
        except _Refusal as error:
            raise UserError(f"{self._name} fails: {error}") from None
        finally:
            self._sessions, self._freed_at = self._sessions - 1, time.monotonic()
            await session.socket.close()

    def _at(self, route: str) -> httpx.URL:
        return self._url.copy_with(path=f"{self._url.path.rstrip('/').removesuffix('/ws')}/{route}")

    def _action_schema(self) -> dict[str, Any]:
        options: dict[str, Any] = {"verify": self._certificates, "trust_env": self._is_remote}
        try:
            with httpx.Client(
                headers=self._headers, timeout=self._setup.settings.timeout_s, **options
            ) as http:
                response = http.get(self._at("schema"))
        except (httpx.HTTPError, ImportError, ValueError, OverflowError) as error:  # also of a proxy's URL
            raise UserError(f"{self._name} cannot be reached: {error}. Start the server first") from None
        with suppress(ValueError, LookupError, TypeError, RecursionError):
            if isinstance((action := response.json()["action"])["properties"], dict):
                return action
        raise UserError(f"{self._name} gives no OpenEnv schema at /schema (status {response.status_code})")

    async def _connect(self, timeout: Timeout) -> "_Session | None":
        """A new session, or None if the server is full."""
        is_secure = self._url.scheme == "https"
        connecting = _WithoutRedirects(
            str(self._at("ws").copy_with(scheme="wss" if is_secure else "ws")),
            additional_headers=self._headers,
            proxy=self._is_remote or None,
            ssl=self._certificates if is_secure else None,
            max_size=MAX_REPLY_BYTES,
            open_timeout=None,  # `agent.timeout_s` bounds this, and each request
            ping_timeout=None,
            close_timeout=_CLOSE_S,
        )
        try:
            session = _Session(await timeout.wait_for(connecting), self._name)
        except (OSError, WebSocketException) as error:  # whose text may hold the URL
            cause = error.response.status_code if isinstance(error, InvalidStatus) else type(error).__name__
            raise StateLost(f"{self._name} cannot be reached: {cause}") from None
        try:
            await timeout.wait_for(session.ask("state"))  # a server that is full says so in answer
        except BaseException as error:
            code = error.code if isinstance(error, _Refusal) else None
            if code == "EXECUTION_ERROR":  # the environment has no state before its reset
                return session
            await session.socket.close()
            if code == "CAPACITY_REACHED":
                return None
            if isinstance(error, _Refusal | TimeoutError):
                raise StateLost(f"{self._name} opens no session: {error}") from None
            raise
        return session

    async def _connect_once_free(self, timeout: Timeout) -> "_Session":
        """Wait for a session. `reward.retry_s` counts only while no episode of ours is about to free one."""
        began, retry_s = time.monotonic(), self._setup.reward.retry_s
        async with self._queue:
            while not (session := await self._connect(timeout)):
                will_free = self._sessions and not self._setup.may_pause  # a paused one waits for this one
                if not will_free and time.monotonic() > max(began, self._freed_at) + retry_s:
                    raise Unavailable(
                        f"{self._name} has been full for reward.retry_s={retry_s:g}. Raise its "
                        "max_concurrent_envs to the number of episodes under way"
                    )
                await asyncio.sleep(FIRST_PAUSE_S)
            return session


class _WithoutRedirects(connect):
    def process_redirect(self, exc: Exception) -> Exception:
        return exc


class _Answer(BaseModel):
    type: Literal["observation", "state", "error"]
    data: dict[str, Any]


class _Refusal(Exception):
    """The server has answered with an error."""

    def __init__(self, data: dict[str, Any]) -> None:
        super().__init__(redacted(str(data.get("message")))[:2000])
        self.code, self.errors = data.get("code"), data.get("errors", [])


class _Session:
    def __init__(self, socket: ClientConnection, name: str) -> None:
        self.socket, self._name, self._unanswered = socket, name, 0

    async def ask(self, kind: str, **fields: Any) -> dict[str, Any]:
        """The data of the server's answer. Answers to earlier requests, which have timed out, are dropped."""
        request = json.dumps({"type": kind, **fields}, default=str)
        self._unanswered += 1
        with suppress(ConnectionClosed):  # its last answer, which says why, can still be read
            await self.socket.send(request)
        try:
            while self._unanswered:
                text = await self.socket.recv()
                self._unanswered -= 1
            answer = _Answer.model_validate_json(text)
        except ConnectionClosed as error:
            raise StateLost(f"{self._name} has lost the episode's session: {error}") from None
        except ValidationError:
            raise StateLost(f"{self._name} gave an answer that is not OpenEnv's") from None
        if answer.type == "error":
            raise _Refusal(answer.data)
        return answer.data


@dataclass(kw_only=True)
class _ServedEnvironment(Environment):
    """Its `instance` is the session. If its action is a tool call, as in the MCP form, it gives tools."""

    action: dict[str, Any]  # the JSON schema

    async def begin(self, options: dict[str, Any]) -> None:
        self.opening, _, self.done = read_step(await self._ask("reset", options))
        self.separator, self.rewards = "\n\n", [0.0]
        if self._has_tools:
            for tool in (await self._ask("step", {"type": "list_tools"}))["observation"]["tools"]:
                schema = function_schema(tool["name"], tool["description"], tool["input_schema"])
                self.tools.append(Tool(schema, partial(self._call_tool, tool["name"])))

    async def step(self, reply: str) -> Output | None:
        if self._has_tools:
            return None
        try:
            return self._observed(await self._ask("step", _action(self.action, reply)))
        except _Refusal as error:
            if error.code != "VALIDATION_ERROR":
                raise
            raise InvalidAction(error.errors) from None

    @property
    def _has_tools(self) -> bool:
        return {"type", "tool_name", "arguments"} <= self.action["properties"].keys()

    async def _call_tool(self, name: str, arguments: dict[str, Any], _: ToolContext) -> Output:
        step = await self._ask("step", {"type": "call_tool", "tool_name": name, "arguments": arguments})
        self._observed(step)
        if error := step["observation"].get("error"):
            raise RuntimeError(error["message"])
        result = step["observation"]["result"]
        if not (isinstance(result, dict) and "content" in result):
            return str(result)
        if has_image(blocks := result["content"]):
            return [x if x["type"] == "image" else {"text": x.get("text", f"[{x['type']}]")} for x in blocks]
        return "\n".join(block.get("text", f"[{block['type']}]") for block in result["content"])

    def _observed(self, step: dict[str, Any]) -> Output:
        text, reward, self.done = read_step(step)
        self.rewards.append(float(reward or 0))
        return text

    async def _ask(self, kind: str, data: dict[str, Any]) -> dict[str, Any]:
        return await self.timeout.wait_for(self.instance.ask(kind, data=data))


def _action(schema: dict[str, Any], reply: str) -> dict[str, Any]:
    """The reply as an action: the JSON of its fields, or else the value of the only one that it needs."""
    fields, required = schema["properties"], schema.get("required", [])
    needed = required or [name for name in fields if name not in BOOKKEEPING]
    given = None
    with suppress(ValueError):
        given = from_json(reply, allow_inf_nan=False)
    if isinstance(given, dict) and (len(needed) != 1 or set(required) <= given.keys() <= fields.keys()):
        return given
    if len(needed) != 1:
        raise InvalidAction([{"loc": [], "msg": f"it must be a JSON object with {', '.join(needed)}"}])
    return {needed[0]: reply.strip()}
