"""A server that grades over HTTP. Called, it is OpenRLHF's HTTP contract as OpenRLHF's Python contract."""

import asyncio
import json
import socket
import ssl
import time
from contextlib import suppress
from email.utils import parsedate_to_datetime
from functools import cached_property
from typing import Any

import httpx

from models.errors import UserError

BACK_OFF_S = (0.5, 1.0, 2.0)
MAX_RETRY_AFTER_S = 120  # a server that asks for a longer pause gets this one
MAX_REPLY_BYTES = 16 << 20


class Server:
    """Follows no redirect and no proxy, so only the named host is contacted."""

    def __init__(self, url: str, timeout_s: float, headers: dict[str, str]) -> None:
        self._timeout_s, self._headers = timeout_s, {"Content-Type": "application/json"} | headers
        self.longest_call_s = (1 + len(BACK_OFF_S)) * (timeout_s + MAX_RETRY_AFTER_S)
        try:
            self._url = httpx.URL(url)
        except httpx.InvalidURL:  # its text may quote a password
            self._url = httpx.URL()
        if not self._url.host:
            raise UserError("reward.fn: a URL is malformed; write it as http://HOST:PORT/PATH")

    def __str__(self) -> str:
        """Without the password and the query, which may be secrets."""
        return f"{self._url.scheme}://{self._url.netloc.decode()}{self._url.path}"

    def check(self) -> None:
        port = self._url.port or {"http": 80, "https": 443}[self._url.scheme]
        try:
            socket.create_connection((self._url.host, port), self._timeout_s).close()
        except (OSError, UnicodeError, OverflowError) as error:
            raise UserError(f"reward.fn: cannot connect to {self}: {error}. Start the server first") from None

    async def __call__(self, queries: list[str], prompts: list[str], labels: list[Any]) -> Any:
        return await self.ask({"query": queries, "prompts": prompts, "labels": labels})

    async def ask(self, request: dict[str, Any]) -> Any:
        """The reply to a request, both as JSON. What may pass is tried again, after any `Retry-After`."""
        body = json.dumps(request, default=str).encode()
        for pause_s in *BACK_OFF_S, None:
            asked_s = 0.0
            try:
                async with asyncio.timeout(self._timeout_s):
                    response, reply = await self._post(body)
            except TimeoutError:
                fault = f"no reply within reward.timeout_s={self._timeout_s:g}"
            except httpx.HTTPError as error:
                fault = repr(error)
            else:
                if response.is_success:
                    return _parsed(reply)
                fault = f"status {response.status_code}: {reply[:300].decode(errors='replace')}"
                if response.status_code < 500 and response.status_code not in (408, 429):
                    raise ValueError(f"{self}: {fault}")  # the same request would get the same answer
                asked_s = retry_after_s(response.headers.get("Retry-After", ""))
            if pause_s is not None:
                await asyncio.sleep(max(pause_s, asked_s))
        raise ConnectionError(f"{self}, at the last of {len(BACK_OFF_S) + 1} attempts: {fault}")

    @cached_property
    def _client(self) -> httpx.AsyncClient:
        """Made on first use, in the process and the event loop that use it."""
        return httpx.AsyncClient(
            headers=self._headers,
            verify=ssl.create_default_context(),  # the system's certificates
            trust_env=False,
            timeout=None,
            limits=httpx.Limits(max_connections=None),
        )

    async def _post(self, body: bytes) -> tuple[httpx.Response, bytes]:
        reply = bytearray()
        async with self._client.stream("POST", self._url, content=body) as response:
            async for part in response.aiter_bytes():
                reply += part
                if len(reply) > MAX_REPLY_BYTES:
                    raise ValueError(f"the server's reply has more than {MAX_REPLY_BYTES:,} bytes")
        return response, bytes(reply)


def retry_after_s(header: str) -> float:
    """The pause that a `Retry-After` asks for, in seconds or as a date; 0 if it is neither."""
    with suppress(ValueError):
        seconds = (
            float(header) if header[:1].isdigit() else parsedate_to_datetime(header).timestamp() - time.time()
        )
        return min(seconds, MAX_RETRY_AFTER_S)
    return 0.0


def _parsed(reply: bytes) -> Any:
    try:
        return json.loads(reply)
    except (ValueError, RecursionError):
        raise ValueError(f"the server's reply is not JSON: {reply[:300]!r}") from None
