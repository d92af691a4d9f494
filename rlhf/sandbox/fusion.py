"""A sandbox on a SandboxFusion server. Its files are an archive in memory, which is never unpacked here."""

import asyncio
import json
import re
import ssl
import tarfile
from base64 import b64decode, b64encode
from functools import cache
from io import BytesIO
from pathlib import Path, PurePosixPath
from typing import Any

import httpx

from rlhf.plugins.outages import Outage
from rlhf.sandbox import fusion_driver
from rlhf.sandbox.command import KILLED, Command, Result, parts_of

_DRIVER = Path(fusion_driver.__file__).read_text()
_DRIVER_S, _QUEUE_S = 10, 120  # on top of a command's time: for the driver, and for waiting at the server
_LOOPBACK = re.compile(r"localhost|127(\.\d+){3}|::1|0\.0\.0\.0")
_EMPTY_ARCHIVE = bytes(tarfile.RECORDSIZE)
_certificates = cache(ssl.create_default_context)


class FusionSandbox:
    def __init__(self, url: str) -> None:
        self._url, self._archive = url.rstrip("/").removesuffix("/run_code") + "/run_code", _EMPTY_ARCHIVE
        self._turn = asyncio.Lock()  # each command starts from the files that the last has left
        self.folder: Path | None = None  # on the server, for the last command

    def read(self, name: str) -> bytes:
        try:
            with tarfile.open(fileobj=BytesIO(self._archive), mode="r:") as archive:
                member = {PurePosixPath(each.name).parts: each for each in archive}.get(parts_of(name))
                if not member:
                    raise FileNotFoundError(f"there is no {name!r} in the sandbox")
                if member.isreg() and not member.issparse() and (file := archive.extractfile(member)):
                    return file.read()
        except tarfile.TarError as error:
            raise OSError(f"the sandbox's files cannot be read: {error}") from None
        raise OSError(f"{name!r} in the sandbox is not a regular file")

    def write(self, name: str, content: bytes) -> None:
        member, buffer = tarfile.TarInfo("/".join(parts_of(name))), BytesIO(self._archive)
        member.size = len(content)
        with tarfile.open(fileobj=buffer, mode="a") as archive:  # a later member replaces an earlier one
            archive.addfile(member, BytesIO(content))
        self._archive = buffer.getvalue()

    def close(self) -> None:
        self._archive = _EMPTY_ARCHIVE

    async def run(self, command: Command) -> Result:
        """Raises `Outage` if the server fails. The files are then as they were, so it can be run again."""
        async with self._turn:
            reply = await self._post(self._request(command), command)
            run = reply.get("run_result") or {}
            if reply.get("status") == "SandboxError" or fusion_driver.STARTED not in str(run.get("stdout")):
                raise Outage(f"{self}: {reply.get('message') or run.get('stderr') or reply!s:.300}")
            try:
                files = {name: b64decode(content) for name, content in reply["files"].items()}
                exit_code, stdout, stderr, limit, folder = json.loads(files["result.json"])
                result = Result.of(
                    exit_code, b64decode(stdout), b64decode(stderr), limit, command.output_bytes
                )
                self._archive, self.folder = files.get("after.tar", self._archive), Path(folder)
            except (KeyError, ValueError, TypeError):  # the command has taken the driver down with it
                return Result(KILLED, "", "", "time" if run.get("status") == "TimeLimitExceeded" else None)
            return result

    def _request(self, command: Command) -> dict[str, Any]:
        fields = "argv", "env", "timeout_s", "disk_bytes", "output_bytes"
        request = json.dumps({name: getattr(command, name) for name in fields}).encode()
        return {
            "language": "python",
            "code": _DRIVER,
            "stdin": command.stdin.decode(errors="replace"),
            "run_timeout": command.timeout_s + _DRIVER_S,
            "memory_limit_MB": command.memory_bytes >> 20,
            "files": {
                "request.json": b64encode(request).decode(),
                "files.tar": b64encode(self._archive).decode(),
            },
            "fetch_files": ["result.json", "after.tar"],
        }

    async def _post(self, request: dict[str, Any], command: Command) -> dict[str, Any]:
        most_bytes = 2 * command.disk_bytes + 4 * command.output_bytes + (16 << 20)
        body = bytearray()
        try:
            proxied = not _LOOPBACK.fullmatch(httpx.URL(self._url).host)
            async with (
                asyncio.timeout(request["run_timeout"] + _QUEUE_S),
                httpx.AsyncClient(timeout=None, verify=_certificates(), trust_env=proxied) as client,
                client.stream("POST", self._url, json=request) as response,
            ):
                async for part in response.aiter_bytes():
                    body += part
                    if len(body) > most_bytes:
                        raise Outage(f"{self}: the reply has more than {most_bytes:,} bytes")
            if not response.is_success:
                raise Outage(f"{self}: status {response.status_code}")
            return dict(json.loads(body))
        except (httpx.HTTPError, httpx.InvalidURL, TimeoutError, ValueError, TypeError) as error:
            raise Outage(f"{self}: {error!r:.300}") from None

    def __str__(self) -> str:
        """Without the password, the path and the query, which may be secrets."""
        return "SandboxFusion at " + re.split("[/?#]", self._url.partition("//")[2])[0].rpartition("@")[2]
