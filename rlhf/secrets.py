"""Telling which settings are credentials, and keeping those out of everything that a run writes or shows."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from models.errors import RunError, UserError

MASK = "***"
_SHORTEST = 8  # a shorter secret is masked in the settings, but not searched for in other text
_CREDENTIAL = re.compile(
    r"(^|_)(secrets?|pass(word|wd|phrase)?|passwords|pwd|auth|authorization|bearer|credentials?|cookie)$"
    r"|(^|_)(api|access|secret|private|auth|client|license|subscription|app)_?key(_id|s)?$"
    r"|(^|_)secret_|(^|_)(signature|sig)$|^token$|(access|api|auth|bearer|session|hf|hub)_?token$"
)
# With such a word anywhere in its key, the value decides: `target_token=great` is an ordinary setting.
_SUSPECT = re.compile(r"(^|[_.])(secrets?|passwords?|auth|credentials?|token|(api)?keys?)([_.]|$)")
_WORD = r"([A-Z]?[a-z]{1,14}\d{0,2}|[A-Z]{1,8})"
_ORDINARY = re.compile(  # words, a short text, a path, a pattern, or a tokenizer's token
    rf"(?!.*(secret|passw|key)){_WORD}([_. ]{_WORD})*|.{{0,7}}|\.{{0,2}}/.*|.*[\\,].*|<.*>|\[.*\]", re.DOTALL
)
_ASSIGNED = re.compile(r"""([A-Za-z_-]{3,40})(["']: *["']|=)([^\s"'&;]+)""")  # in JSON or a connection string
_WELL_KNOWN = re.compile(
    r"(?<![\w/.-])(sk-[\w-]{16,}|(hf|gh[pous]|gsk)_[A-Za-z0-9]{20,}|(AKIA|AIza)[\w-]{16,})"
)
_BEARER = re.compile(r"(?<=\bBearer )[\w.~+/=-]{8,}")
_OPAQUE = re.compile(r"(?=.*\d)(?=.*[A-Za-z])[\w+=-]{16,}")
_URL = re.compile(r"[a-zA-Z][\w+]*://[^\s'\"]+")
_LOGIN, _QUERY_VALUE = re.compile(r"(?<=://)[^/\s]*(?=@)"), re.compile(r"(?<=[?&])([^=&#\s]+)=([^&#\s]+)")
_WEB_PATH = re.compile(r"(https?://[^/?#]*)([^?#]*)(.*)", re.IGNORECASE)
_PART_OF_A_NAME = re.compile(r".{0,8}|[A-Z]?[a-z]{1,14}([A-Z][a-z]{2,14})*[A-Z]{0,4}\d{0,2}")
_known: set[str] = set()


def _is_credential(key: str, value: Any) -> bool:
    """By a dotted key, or the name of an environment variable."""
    if re.search(r"headers(\.|$)", key):
        return True
    if isinstance(value, float) or (isinstance(value, int) and value < 1000):  # as in `pass=1`
        return False
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|-", "_", key).lower()
    if _CREDENTIAL.search(words.rpartition(".")[2]):
        return True
    is_suspect = _SUSPECT.search(words) and not key.startswith("data.")
    return bool(is_suspect) and not _ORDINARY.fullmatch(str(value))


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
    is_prompt = key.startswith(("data.", "teacher.prompt_template"))
    return value if is_prompt else _ASSIGNED.sub(_without_assigned, value)


def _without_assigned(match: re.Match[str]) -> str:
    name, sign, value = match.groups()
    is_secret = not value.startswith("${") and _is_credential(name, value)
    return f"{name}{sign}{_hidden(value)}" if is_secret else match[0]


def stands_for_a_credential(key: str, value: Any) -> bool:
    """Whether this is the `MASK` that a run folder or `from-verl` shows in a credential's place."""
    return isinstance(value, str) and value == MASK and _is_credential(key, "0f1e2d3c4b5a")


def _without_login(url: str) -> str:
    def query_value(match: re.Match[str]) -> str:
        name, value = match.groups()
        is_secret = name.lower() in ("key", "code") or _is_credential(name, value)
        is_secret |= len(value) >= 16 and not _ORDINARY.fullmatch(value)
        return f"{name}={_hidden(value) if is_secret and not value.startswith('${') else value}"

    url = _LOGIN.sub(lambda login: _hidden(login[0]), url)
    if match := _WEB_PATH.fullmatch(url):
        start, path, rest = match.groups()
        segments = [_hidden(x) if _is_token(x, before) else x for before, x in pairwise(path.split("/"))]
        url = "/".join([start, *segments]) + rest
    return _QUERY_VALUE.sub(query_value, url)


def _is_token(segment: str, before: str) -> bool:
    """Whether this segment of a URL's path follows a word such as `token`, or is long and no plain name."""
    if "${" in segment or before in ("resolve", "raw", "blob"):  # a commit comes after these
        return False
    if len(segment) >= _SHORTEST and (before == "key" or _CREDENTIAL.search(before.lower())):
        return True
    is_name = all(map(_PART_OF_A_NAME.fullmatch, re.split(r"[-_.]", segment)))
    return len(segment) >= 12 and (not is_name or bool(re.search("secret|passw", segment, re.IGNORECASE)))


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
