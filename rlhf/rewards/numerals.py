"""The many ways to write a number, brought to the few that the graders read: `1500`, `0.25` and `7/2`."""

import re
import unicodedata
from collections.abc import Callable
from decimal import Decimal
from fractions import Fraction

type Rewrite = str | Callable[[re.Match[str]], str]

_START = r"(?<![\w.^/])"  # of a number that is no exponent, denominator or part of a name
_DECIMAL = rf"{_START}(\d{{1,30}}(?:\.\d{{1,30}})?)"
_PROPER = r"(\d{1,9})/(\d{1,9})(?![\d^/]|\.\d)"
_POWERS = {"thousand": 3, "million": 6, "billion": 9}


def _plain_characters(text: str) -> str:
    return unicodedata.normalize("NFKC", text).replace("\u2212", "-").replace("\u2044", "/")


def _scaled(number: str, exponent: str | int) -> str:
    return f"{Decimal(f'{number}e{exponent}'):f}"


def _mixed(match: re.Match[str]) -> str:
    whole, above, below = map(int, match.groups())
    return f"{whole * below + above}/{below}" if above < below else match[0]


def _repeating(match: re.Match[str]) -> str:
    whole, fixed, period = match.groups()
    rest = Fraction(int(period), int("9" * len(period)))
    return str((int(whole + fixed or 0) + rest) / 10 ** len(fixed))


# In order: a later pattern reads what the earlier ones wrote.
_REWRITES: dict[str, Rewrite] = {
    r"[\uff10-\uff19\u00a0\u2009\u202f\u2044\u2212]": lambda match: _plain_characters(match[0]),
    r"(?<!\w)(?<!\d )\u2013(?=\d)": "-",  # a dash, but not that of a range
    r"(?<=\d)(?=[¼-¾⅐-⅞])": " ",
    r"[¼-¾⅐-⅞]": lambda match: _plain_characters(match[0]),
    r"(?:(?<=[\d)])|(?<=(?<![A-Za-z])[a-ln-z]))⁻?[⁰¹²³⁴-⁹]+": (  # `m²` is a unit
        lambda match: f"^{{{_plain_characters(match[0])}}}"
    ),
    r"∛(\d+)": r"\\sqrt[3]{\1}",
    rf"{_START}\d{{1,3}}(?:(?:[ _]|\\,|\{{,\}}|,\\!)\d{{3}}){{1,9}}(?![\d/])": lambda x: re.sub(
        r"\D", "", x[0]
    ),
    r"(?<=\d) ?[x\u00d7·] ?(?=10\^)": r" \\times ",
    r"(?<=\d) ?÷ ?(?=\d)": "/",
    rf"{_DECIMAL} ({'|'.join(_POWERS)})\b": lambda match: _scaled(match[1], _POWERS[match[2]]),
    rf"(?!\d{{1,30}}e[-+]\d\b){_DECIMAL}[eE]([-+]?\d{{1,2}})\b": lambda match: _scaled(*match.groups()),
    rf"{_START}(\d{{1,30}}) +{_PROPER}": _mixed,
    rf"{_START}(\d{{0,30}})\.(\d{{0,30}})\\overline\{{(\d{{1,30}})\}}": _repeating,
}
# `2e-1` may be twice Euler's number less one, and `3 and 1/2` may be two answers.
_AMBIGUOUS: dict[str, Rewrite] = {
    rf"{_DECIMAL}e([-+]\d)\b": lambda match: _scaled(*match.groups()),
    rf"{_START}(\d{{1,30}}) and {_PROPER}": _mixed,
}


def readings(text: str) -> list[str]:
    """The text with its numbers in plain form: `3½` gives `7/2`, and `1.5e3` gives `1500`.

    If a number is ambiguous, the second reading leaves it as it is.
    """
    cautious = _rewritten(text, _REWRITES)
    return list(dict.fromkeys([_rewritten(cautious, _AMBIGUOUS), cautious]))


def _rewritten(text: str, rewrites: dict[str, Rewrite]) -> str:
    for pattern, rewrite in rewrites.items():
        text = re.sub(pattern, rewrite, text)
    return text
