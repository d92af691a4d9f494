"""The built-in `math`. It has a file to itself because math-verify is slow to import."""

from functools import lru_cache
from typing import Any

from math_verify import parse, verify

from rlhf.rewards.graders import references


def math(solution_str: str, ground_truth: Any) -> float:
    """1 if the response's final answer is mathematically equal to the reference."""
    expected = [form for answer in references(ground_truth) for form in _parsed(answer)]
    # By default math-verify passes its own errors and timeouts off as wrong answers.
    return float(verify(expected, parse(solution_str, raise_on_error=True), raise_on_error=True))


@lru_cache(maxsize=4096)
def _parsed(answer: str) -> list[Any]:
    # math-verify finds LaTeX only between delimiters, and data sets mostly store it bare.
    delimited = "\\boxed" in answer or answer.replace("\\$", "").count("$") > 1
    forms = parse(answer if delimited else f"\\boxed{{{answer}}}", raise_on_error=True)
    if not forms:
        raise ValueError(f"math-verify cannot read the reference answer {answer!r:.200}")
    return forms
