"""The built-in graders that need no library. They are ordinary functions in verl's contract."""

import re
from decimal import Decimal
from fractions import Fraction
from typing import Any

from rlhf.rewards.numerals import readings

_NUMBER = r"-?\\?\$?(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+|(?=\.\d))(?:\.\d+)?(?:/\d+)?"
_ANY = re.compile(rf"(?<![\d.]){_NUMBER}")
# Words and decoration may come first, but no other digits or line. What goes on as a sum is no answer.
_LEADING = re.compile(
    rf"\s*+[^\d\n]{{0,80}}?((?>{_NUMBER}))(?![,.e]?\d| ?([-+*/^]|\\times) ?\d|[+*/^][\w{{])"
)

_SOURCES = {
    "gsm8k": r"(.*/)?gsm8k",
    "math": r"(.*/)?(math(-?500|-lighteval|_dapo.*)?|(aime|amc)([-_]?\d.*)?)|numina_.*",
    "geometry3k": r"(.*/)?(geometry3k|geo3k)",
    "code": r"(.*/)?(apps|code_?contests|codeforces|taco|(openai_)?humaneval|mbpp)",
}


def grader_for(source: str) -> str | None:
    """The built-in for a `data_source` of verl's."""
    return next((name for name, form in _SOURCES.items() if re.fullmatch(form, source, re.IGNORECASE)), None)


def gsm8k(solution_str: str, ground_truth: Any, marker: str = "####") -> float:
    """1 if the last number that follows a `marker` is the answer. An empty marker takes the last of all."""
    expected = []
    for answer in references(ground_truth):
        numbers = _ANY.findall(readings(answer.rpartition(marker or "####")[2])[0])
        if len(numbers) != 1 or (value := _value(numbers[0])) is None:
            raise ValueError(f"the reference answer {answer!r:.200} is not one number")
        expected.append(value)
    if marker:
        tails = (readings(tail)[0] for tail in solution_str.split(marker)[1:])
        given = [match[1] for tail in tails if (match := _LEADING.match(tail))]
    else:
        given = _ANY.findall(readings(solution_str)[0])
    return float(bool(given) and _value(given[-1]) in expected)


def exact_match(solution_str: str, ground_truth: Any, ignore_case: bool = False) -> float:
    """1 if the response is the answer, but for space at either end."""
    fold = str.casefold if ignore_case else str
    return float(fold(solution_str.strip()) in map(fold, references(ground_truth)))


def regex(solution_str: str, pattern: str) -> float:
    """1 if the pattern occurs in the response. A dot also matches a line break."""
    return float(re.search(str(pattern), solution_str, re.DOTALL) is not None)


def references(ground_truth: Any) -> list[str]:
    """The accepted answers as text. A column may hold a list of them, or a whole GSM8K solution."""
    answers = ground_truth if isinstance(ground_truth, list) else [ground_truth]
    texts = [f"{Decimal(str(each)):f}" if isinstance(each, float) else str(each) for each in answers]
    return [text.rpartition("####")[2].strip() for text in texts]


def _value(number: str) -> Fraction | None:
    above, _, below = re.sub(r"[\\$,]", "", number).partition("/")
    try:
        return Fraction(above) / int(below or 1)
    except (ValueError, ZeroDivisionError):  # thousands of digits, or x/0: a wrong answer like any other
        return None
