"""A server that grades over HTTP. Called, it is OpenRLHF's HTTP contract as OpenRLHF's Python contract."""

import asyncio
import base64
import json
import re
import ssl
from functools import cached_property, partial
from typing import Any

import httpx

from models.errors import UserError
from rlhf.config.reward import RewardSettings
from rlhf.plugins.outages import Outage, Unavailable, host
from rlhf.secrets import learn, redacted

MAX_REPLY_BYTES = 16 << 20
TRIES_OF_ONE_REQUEST = 6  # that gets a 500 while the server answers others
LOOPBACK = re.compile(r"localhost|127(\.\d+){3}|::1|0\.0\.0\.0")
_HEADER = re.compile(r"[!-9;-~]+:[ -~]*")


class Server:
    """Uses the environment's proxies, except for loopback. Follows no redirect, which would take the keys."""

    def __init__(self, url: str, settings: RewardSettings, headers: dict[str, str]) -> None:
        self._timeout_s, self._retry_s = settings.timeout_s, settings.retry_s
        self._headers = {name: value.strip() for name, value in headers.items()}
        self._answered = b""  # the latest request that got a reply
        try:
            self._url = httpx.URL(url)
        except httpx.InvalidURL:  # its text may quote a password
            self._url = httpx.URL()
        if not self._url.host:
            raise UserError("reward.fn: a URL is malformed; write it as http://HOST:PORT/PATH")
        learn({"headers": self._credentials()})
        for name, value in self._headers.items():
            if not _HEADER.fullmatch(f"{name}:{value}"):
                raise UserError(f"reward.headers: {name} for {self} must be one line of ASCII")

    def __str__(self) -> str:
        """Without the password, the path and the query, which may be secrets."""
        return f"{self._url.scheme}://{self._url.netloc.decode()}"

    def check(self) -> None:
        """Any reply will do, and so will none, once there is a connection."""
        try:
            with httpx.Client(timeout=httpx.Timeout(self._timeout_s, read=1), **self._options()) as client:
                client.head(str(self))
        except (httpx.ReadTimeout, httpx.ReadError, httpx.RemoteProtocolError):
            pass
        except (httpx.HTTPError, ImportError, ValueError, OverflowError) as error:  # also of a proxy's URL
            raise UserError(f"reward.fn: cannot connect to {self}: {error}. Start the server first") from None

    async def __call__(self, queries: list[str], prompts: list[str], labels: list[Any]) -> Any:
        return await self.ask({"query": queries, "prompts": prompts, "labels": labels})

    async def ask(self, request: dict[str, Any]) -> Any:
        """The reply to a request, both as JSON. Raises `Outage` if there is none within `reward.retry_s`."""
        body = json.dumps(request, default=str).encode()
        reply = await host(str(self)).ask(partial(self._attempt, body), self._retry_s)
        try:
            return json.loads(reply)
        except (ValueError, RecursionError):
            raise Outage(f"{self}: the reply is not JSON: {_start_of(reply)}") from None

    async def _attempt(self, body: bytes) -> bytes:
        """A 500 may be due to the server or to the request. Repeating an answered request tells which."""
        for _ in range(TRIES_OF_ONE_REQUEST):
            try:
                reply, self._answered = await self._exchange(body), body
                return reply
            except Unavailable as error:
                if error.status != 500 or error.retry_after or self._answered in (b"", body):
                    raise
                fault = error
            await self._exchange(self._answered)
        raise Outage(f"{fault}. It answers other requests, but keeps failing on this one")

    async def _exchange(self, body: bytes) -> bytes:
        try:
            async with asyncio.timeout(self._timeout_s):
                response, reply = await self._post(body)
        except TimeoutError:
            raise Unavailable(f"{self}: no reply within reward.timeout_s={self._timeout_s:g}") from None
        except httpx.HTTPError as error:
            raise Unavailable(f"{self}: {error!r}") from None
        if response.is_success:
            return reply
        status, retry_after = response.status_code, response.headers.get("Retry-After", "")
        text = f"{self}: status {status}: {_start_of(reply)}"
        if status >= 500 or status in (408, 429):
            raise Unavailable(text, retry_after, status)
        raise Outage(text)

    async def _post(self, body: bytes) -> tuple[httpx.Response, bytes]:
        reply = bytearray()
        async with self._client.stream("POST", self._url, content=body) as response:
            async for part in response.aiter_bytes():
                reply += part
                if len(reply) > MAX_REPLY_BYTES:
                    raise Outage(f"{self}: the reply has more than {MAX_REPLY_BYTES:,} bytes")
        return response, bytes(reply)

    @cached_property
    def _client(self) -> httpx.AsyncClient:
        """Made on first use, in the process and the event loop that use it."""
        learn({"url": str(self._url), "headers": self._credentials()})
        headers = {"Content-Type": "application/json"} | self._headers
        limits = httpx.Limits(max_connections=None)
        return httpx.AsyncClient(headers=headers, timeout=None, limits=limits, **self._options())

    def _credentials(self) -> list[str]:
        """The headers' values and the URL's login as they are sent, which an error's reply may quote."""
        login = f"{self._url.username}:{self._url.password}".encode()
        return [*self._headers.values(), base64.b64encode(login).decode()]

    def _options(self) -> dict[str, Any]:
        certificates = ssl.create_default_context()  # the system's
        return {"verify": certificates, "trust_env": not LOOPBACK.fullmatch(self._url.host)}


def _start_of(reply: bytes) -> str:
    return redacted(reply.decode(errors="replace"))[:300]
