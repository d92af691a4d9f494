"""MCP servers, as the JSON files of Claude, Cursor and VS Code describe them."""

import os
import re
from functools import partial
from pathlib import Path
from typing import Any, Literal, Self
from urllib.parse import urlsplit

from pydantic import AliasChoices, BaseModel, ConfigDict, Field, ValidationError, model_validator

from models.errors import UserError
from rlhf.chat.plain import each_text
from rlhf.secrets import learn

_VARIABLE = re.compile(r"\$\{(?:env:)?(?P<name>[^}]*?)(?::-(?P<default>[^}]*))?\}")
_PUBLIC_HEADERS = ("accept", "content-type", "user-agent")
_FOR_EDITORS = ("alwaysAllow", "autoApprove", "description", "gallery", "timeout", "trust", "version")


class ServerConfig(BaseModel):
    model_config = ConfigDict(extra="forbid", coerce_numbers_to_str=True)

    type: Literal["stdio", "sse", "http", "streamable-http", "streamable_http", "streamableHttp"] | None = (
        Field(None, validation_alias=AliasChoices("type", "transport"))
    )
    url: str = Field("", pattern="^https?://", validation_alias=AliasChoices("url", "serverUrl", "httpUrl"))
    headers: dict[str, str] = {}
    command: str = ""
    args: list[str] = []
    env: dict[str, str] | None = None
    cwd: str | None = None

    @model_validator(mode="after")
    def _one_transport(self) -> Self:
        if bool(self.url) == bool(self.command) or (self.type and (self.type == "stdio") == bool(self.url)):
            raise ValueError("give either a url, or a command with the type stdio")
        if (self.args or self.env or self.cwd) if self.url else self.headers:
            raise ValueError("headers go with a url, and args, env and cwd with a command")
        return self

    @property
    def is_sse(self) -> bool:
        return self.type == "sse" or (not self.type and urlsplit(self.url).path.rstrip("/").endswith("/sse"))

    @property
    def host(self) -> str:
        """Where it is, without any credential."""
        return urlsplit(self.url).netloc.rpartition("@")[2] or Path(self.command).name


def servers_in(entries: dict[str, dict[str, Any]]) -> dict[str, ServerConfig]:
    """The servers that are not `disabled`, by name, with the environment's variables filled in."""
    servers = {}
    for name, entry in entries.items():
        if entry.get("disabled"):
            continue
        own = {key: value for key, value in entry.items() if key not in ("disabled", *_FOR_EDITORS)}
        filled = each_text(own, partial(_VARIABLE.sub, _variable))
        try:
            servers[name] = ServerConfig.model_validate(filled)
        except ValidationError as error:
            first = error.errors(include_input=False)[0]  # a value may be a secret
            raise UserError(": ".join(map(str, [name, *first["loc"], first["msg"]]))) from None
        headers = servers[name].headers.items()
        learn(
            filled | {"headers": {key: value for key, value in headers if key.lower() not in _PUBLIC_HEADERS}}
        )
    return servers


def _variable(match: re.Match[str]) -> str:
    of_editors = {"workspaceFolder": str(Path.cwd()), "userHome": str(Path.home())}
    value = os.environ.get(match["name"], of_editors.get(match["name"], match["default"]))
    if value is None:
        raise UserError(f"{match[0]} names no environment variable that is set")
    learn({}, [value])
    return value
