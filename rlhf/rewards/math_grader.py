"""The built-in `math`. It has a file to itself because importing math-verify takes a second."""

from functools import lru_cache
from typing import Any

from math_verify import parse, verify

from rlhf.rewards.graders import reference


def math(solution_str: str, ground_truth: Any) -> float:
    """1 if the response's final answer is mathematically equal to the reference."""
    expected = _expected(reference(ground_truth))
    # By default math-verify passes its own errors and timeouts off as wrong answers.
    return float(verify(expected, parse(solution_str, raise_on_error=True), raise_on_error=True))


@lru_cache(maxsize=4096)
def _expected(answer: str) -> list[Any]:
    # math-verify finds LaTeX only between delimiters, and data sets mostly store it bare.
    parsed = parse(answer if "\\boxed" in answer else f"\\boxed{{{answer.strip('$')}}}")
    if not parsed:
        raise ValueError(f"math-verify cannot read the reference answer {answer!r:.200}")
    return parsed
