"""OpenRLHF's HTTP contract, as an async function in OpenRLHF's Python contract."""

import asyncio
import base64
import http.client
import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from typing import Any
from urllib.parse import unquote, urlsplit

from models.errors import UserError

BACK_OFF_S = (0.5, 1.0, 2.0)
MAX_REPLY_BYTES = 16 << 20


def is_url(entry: str) -> bool:
    return entry.startswith(("http://", "https://"))


class Server:
    """Uses http.client, which follows no redirect and no proxy: only the named host is contacted."""

    def __init__(self, url: str, timeout_s: float, concurrency: int) -> None:
        self._timeout_s = timeout_s
        # A thread outlives its attempt when a reply trickles in, so there are spare ones.
        self._threads = ThreadPoolExecutor(concurrency * (len(BACK_OFF_S) + 1))
        self._headers = {"Content-Type": "application/json"}
        try:
            self._url = urlsplit(url)
            self._connection()
        except (ValueError, http.client.InvalidURL) as error:
            raise UserError(f"reward.fn: a URL is malformed: {error}") from None
        if self._url.username:
            login = unquote(f"{self._url.username}:{self._url.password or ''}")
            self._headers["Authorization"] = f"Basic {base64.b64encode(login.encode()).decode()}"

    def __str__(self) -> str:
        """Without the password and the query, which may be secrets."""
        return f"{self._url.scheme}://{self._url.netloc.rpartition('@')[2]}{self._url.path}"

    def check(self) -> None:
        try:
            with closing(self._connection()) as connection:
                connection.connect()
        except (OSError, UnicodeError) as error:
            raise UserError(f"reward.fn: cannot connect to {self}: {error}. Start the server first") from None

    async def __call__(self, queries: list[str], prompts: list[str], labels: list[Any]) -> Any:
        body = json.dumps({"query": queries, "prompts": prompts, "labels": labels}, default=str).encode()
        for wait in 0, *BACK_OFF_S:
            await asyncio.sleep(wait)
            try:
                request = asyncio.wrap_future(self._threads.submit(self._post, body))
                status, reply = await asyncio.wait_for(request, self._timeout_s)
            except TimeoutError:
                fault = f"no reply within reward.timeout_s={self._timeout_s:g}"
            except (OSError, http.client.HTTPException) as error:
                fault = repr(error)
            else:
                if 200 <= status < 300:
                    return _parsed(reply)
                fault = f"status {status}: {reply[:300].decode(errors='replace')}"
                if status < 500 and status not in (408, 429):
                    raise ValueError(f"{self}: {fault}")  # the same request would get the same answer
        raise ConnectionError(f"{self}, at the last of {len(BACK_OFF_S) + 1} attempts: {fault}")

    def _connection(self) -> http.client.HTTPConnection:
        if not self._url.hostname:
            raise ValueError("it names no host")
        kind = http.client.HTTPSConnection if self._url.scheme == "https" else http.client.HTTPConnection
        return kind(self._url.hostname, self._url.port or kind.default_port, timeout=self._timeout_s)

    def _post(self, body: bytes) -> tuple[int, bytes]:
        target = self._url._replace(scheme="", netloc="", fragment="").geturl() or "/"
        with closing(self._connection()) as connection:
            connection.request("POST", target, body, self._headers)
            response = connection.getresponse()
            reply = response.read(MAX_REPLY_BYTES + 1)
            if response.length and len(reply) <= MAX_REPLY_BYTES:
                raise http.client.IncompleteRead(reply, response.length)
            return response.status, reply


def _parsed(reply: bytes) -> Any:
    if len(reply) > MAX_REPLY_BYTES:
        raise ValueError(f"the server's reply has more than {MAX_REPLY_BYTES:,} bytes")
    try:
        return json.loads(reply)
    except ValueError:
        raise ValueError(f"the server's reply is not JSON: {reply[:300]!r}") from None
