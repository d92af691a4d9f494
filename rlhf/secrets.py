"""Telling which settings are credentials, and keeping those out of everything that a run writes or shows."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from models.errors import RunError, UserError

MASK = "***"
_SHORTEST = 8  # a shorter secret is masked in the settings, but not searched for in other text
_CREDENTIAL = re.compile(
    r"(^|_)(secret|pass(word|wd|phrase)?|pwd|auth|authorization|bearer|credentials?|cookie|signature|sig)$"
    r"|(^|_)(api|access|secret|private|auth|client|license|subscription|app)_?key(_id|s)?$"
    r"|(^|_)secret_|(^|_)token$|^(access|api|auth)token$"
)
# A tokenizer's tokens are no credentials.
_HARMLESS = re.compile(
    r"(^|_)(eos|bos|pad|unk|sep|mask|cls|stop|end|start|special|think|answer|per|max)_token$"
)
_COLUMN = re.compile(r"[A-Za-z_.]{1,20}\d{0,2}")  # what `answer_key` holds, and `judge_key` does not
_WELL_KNOWN = re.compile(
    r"(?<![\w/.-])(sk-[\w-]{16,}|(hf|gh[pous]|gsk)_[A-Za-z0-9]{20,}|(AKIA|AIza)[\w-]{16,})"
)
_BEARER = re.compile(r"(?<=\bBearer )[\w.~+/=-]{8,}")
_OPAQUE = re.compile(r"(?=.*\d)(?=.*[A-Za-z])[\w+=-]{16,}")
_URL = re.compile(r"[a-zA-Z][\w+]*://[^\s'\"]+")
_LOGIN, _QUERY_VALUE = re.compile(r"(?<=://)[^/\s]*(?=@)"), re.compile(r"(?<=[?&])([^=&#\s]+)=([^&#\s]+)")
_known: set[str] = set()


def _is_credential(key: str, value: Any) -> bool:
    """By the last part of a dotted key, or the name of an environment variable."""
    if re.search(r"(^|\.)headers(\.|$)", key):
        return True
    if isinstance(value, float) or (isinstance(value, int) and value < 1000):  # as in `pass=1`
        return False
    name = re.sub(r"(?<=[a-z])(?=[A-Z])|-", "_", key.rpartition(".")[2]).lower()
    if _CREDENTIAL.search(name):
        return not _HARMLESS.search(name)
    is_key = f"_{name}".endswith("_key") and not key.startswith("data.")
    return is_key and not _COLUMN.fullmatch(str(value))


def masked(value: Any, key: str = "") -> Any:
    """Settings with `MASK` for each credential. A reference such as `${oc.env:KEY}` stays."""
    if isinstance(value, Mapping):
        return {name: masked(each, f"{key}.{name}".lstrip(".")) for name, each in value.items()}
    if isinstance(value, list | tuple):
        return [masked(each, key) for each in value]
    if value in (None, "") or isinstance(value, bool) or re.fullmatch(r"(\w+ )?\$\{[^,]*\}", str(value)):
        return value
    if _is_credential(key, value):
        return _hidden(str(value))
    if not isinstance(value, str):
        return value
    value = _URL.sub(lambda url: _without_login(url[0]), value)
    for pattern in _WELL_KNOWN, _BEARER:
        value = pattern.sub(lambda secret: _hidden(secret[0]), value)
    return value


def _without_login(url: str) -> str:
    def query_value(match: re.Match[str]) -> str:
        name, value = match.groups()
        is_secret = name.lower() in ("key", "code") or len(value) >= 16 or _is_credential(name, value)
        return f"{name}={_hidden(value) if is_secret and not value.startswith('${') else value}"

    return _QUERY_VALUE.sub(query_value, _LOGIN.sub(lambda login: _hidden(login[0]), url))


def _hidden(secret: str) -> str:
    """`MASK`. From now on `redacted` knows the secret, also without a user's name or `Bearer` before it."""
    forms = {secret, secret.rpartition(":")[2], secret.rpartition(" ")[2]}
    _known.update(each for form in forms for each in (form, unquote(form)) if len(each) >= _SHORTEST)
    return MASK


def learn(settings: Mapping[str, Any], from_environment: Iterable[Any] = ()) -> None:
    """Remember the credentials among the settings and the environment's variables.

    Of the values that settings took `from_environment`, those that look random count whatever their name.
    """
    masked(settings)
    for value in from_environment:
        if _OPAQUE.fullmatch(str(value)):
            _hidden(str(value))
    for name, text in os.environ.items():
        if len(text) >= 12 and not text.startswith("/") and _is_credential(name, text):
            _hidden(text)


def _longest_first() -> list[str]:
    return sorted(_known, key=len, reverse=True)


def redacted(text: str) -> str:
    """The text with `MASK` in place of every credential that has been seen."""
    for secret in _longest_first():
        text = text.replace(secret, MASK)
    return text


@contextmanager
def redacting_errors() -> Iterator[None]:
    try:
        yield
    except (UserError, RunError) as error:
        error.args = (redacted(str(error)),)
        raise


def scrub(log: Path, start: int) -> int:
    """Overwrite every credential from about `start` on with stars, while others append. Returns the size."""
    secrets = [each.encode(errors="surrogateescape") for each in _longest_first()]
    if not secrets:
        return 0
    with log.open("r+b") as file:
        start = start if start <= log.stat().st_size else 0  # it has been replaced by a new one
        start = file.seek(max(0, start - len(secrets[0])))
        text = file.read()
        for secret in secrets:
            for match in re.finditer(re.escape(secret), text):
                os.pwrite(file.fileno(), b"*" * len(secret), start + match.start())
    return start + len(text)
