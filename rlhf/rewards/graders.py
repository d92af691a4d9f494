"""The built-in graders that need no library. They are ordinary functions in verl's contract."""

import re
from fractions import Fraction
from typing import Any

_NUMBER = r"[-\u2212]?\\?\$?(?:\d{1,3}(?:(?:,|\{,\})\d{3})+(?!\d)|\d+|(?=\.\d))(?:\.\d+)?(?:/\d+)?"
_LAST = re.compile(rf"(?<![\d.]){_NUMBER}")
# Words and decoration may come first, but no other digits or line. What goes on as a sum is no answer.
_FIRST = re.compile(rf"\s*[^\d\n]{{0,80}}?((?>{_NUMBER}))(?![,.]?\d| ?[-+*/^] ?\d|[+*/^]\w)")

_SOURCES = {
    "gsm8k": r"(.*/)?gsm8k",
    "math": r"(.*/)?(math(-?500|-lighteval|_dapo.*)?|(aime|amc)([-_]?\d.*)?)|numina_.*",
}


def grader_for(source: str) -> str | None:
    """The built-in for a `data_source` of verl's."""
    return next((name for name, form in _SOURCES.items() if re.fullmatch(form, source, re.IGNORECASE)), None)


def gsm8k(solution_str: str, ground_truth: Any, marker: str = "####") -> float:
    """1 if the number after the last `marker` is the answer. With an empty marker, the last number counts."""
    expected = _leading_number(reference(ground_truth))
    if expected is None:
        raise ValueError(f"the reference answer {ground_truth!r:.200} is not a number")
    if marker:
        _, found, tail = solution_str.rpartition(marker)
        return float(bool(found) and _leading_number(tail) == expected)
    numbers = _LAST.findall(solution_str)
    return float(bool(numbers) and _value(numbers[-1]) == expected)


def exact_match(solution_str: str, ground_truth: Any, ignore_case: bool = False) -> float:
    """1 if the response is the answer, or one of a list of answers, but for space at either end."""
    fold = str.casefold if ignore_case else str
    answers = ground_truth if isinstance(ground_truth, list) else [ground_truth]
    return float(fold(solution_str.strip()) in [fold(str(answer).strip()) for answer in answers])


def regex(solution_str: str, pattern: str) -> float:
    """1 if the pattern occurs in the response. A dot also matches a line break."""
    return float(re.search(str(pattern), solution_str, re.DOTALL) is not None)


def reference(ground_truth: Any) -> str:
    """The answer itself, where the column holds a whole GSM8K solution."""
    return str(ground_truth).rpartition("####")[2].strip()


def _leading_number(text: str) -> Fraction | None:
    return _value(match[1]) if (match := _FIRST.match(text)) else None


def _value(number: str) -> Fraction | None:
    above, _, below = re.sub(r"[\\$,{}]", "", number).replace("\u2212", "-").partition("/")
    try:
        return Fraction(above) / int(below or 1)
    except (ValueError, ZeroDivisionError):  # thousands of digits, or x/0: a wrong answer like any other
        return None
