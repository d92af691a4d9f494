"""The built-in grader `code`. It is an ordinary function in verl's contract."""

import json
import math
import re
import secrets
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from models.errors import UserError
from rlhf.chat.messages import text_of
from rlhf.rewards.code.problems import Assertions, Exchanges, tests_of
from rlhf.sandbox.box import Sandbox

if TYPE_CHECKING:
    from rlhf.data.prompts import Prompt

TOLERANCE = 1e-6  # for a printed number whose expected form has a decimal point
_HARNESS = Path(__file__).with_name("harness.py").read_text()
_FENCE = re.compile(r"^[ \t]*```.*\n?|```(?:python3?|py)[ \t]*\n|```[ \t]*$", re.MULTILINE | re.IGNORECASE)
_PYTHON = ("", "python", "python3", "py")


async def code(
    solution_str: str,
    ground_truth: Any = None,
    extra_info: Any = None,
    prompt: Any = "",
    partial: bool = False,
    max_cases: int | None = None,
) -> dict[str, float]:
    """1 if the response's program passes all the row's tests, or with `partial` the share that it passes."""
    tests = tests_of(ground_truth, extra_info, _task_in(prompt))
    if isinstance(tests, Exchanges):
        passed, timed_out = await _exchange(program_in(solution_str), tests.cases[:max_cases], partial)
    else:
        passed, timed_out = await _call(program_in(solution_str, tests.under_test), tests, max_cases, partial)
    share = passed / len(tests.cases[:max_cases])
    return {"score": share if partial else float(share == 1), "timed_out": float(timed_out)}


def require_gradable(prompts: Iterable["Prompt"], kwargs: dict[str, Any]) -> None:
    """Raises `UserError` for options that make no sense, or for one of these rows that has no tests."""
    most = kwargs.get("max_cases")
    if most is not None and (type(most) is not int or most < 1):
        raise UserError(f"reward.kwargs.max_cases must be a whole number of at least 1, not {most!r}")
    if not isinstance(kwargs.get("partial", False), bool):
        raise UserError("reward.kwargs.partial must be true or false")
    for prompt in prompts:
        columns = prompt.columns or {}
        try:
            tests_of(prompt.answer, columns.get("extra_info") or columns, "")
        except ValueError as error:
            raise UserError(f"The grader code cannot use {prompt.where}: {error}") from None


def _task_in(prompt: Any) -> str:
    """The prompt's text, or that of a conversation's turns by the user."""
    if isinstance(prompt, str):
        return prompt
    return "\n".join(text_of(each["content"]) for each in prompt if each["role"] == "user")


def program_in(response: str, names: tuple[str, ...] = ()) -> str:
    """The last block of Python, preferring one that defines something. Without a block, the whole response.

    A model often ends with a block that only shows how to call its function.
    """
    answer = response.rpartition("</think>")[2]
    fences, parts = _FENCE.findall(answer), _FENCE.split(answer)
    languages = [fence.strip(" \t\r\n`").lower() for fence in fences[::2]]
    if languages == [""] and len(fences) == 1 and parts[0].strip() and not parts[0].rstrip().endswith(":"):
        return parts[0]  # the prompt has opened the block
    blocks = [block for language, block in zip(languages, parts[1::2], strict=True) if language in _PYTHON]
    wanted = [[f"def {name}(" for name in names], ["def ", "input", "stdin"], [""]]
    preferred = (
        block for marks in wanted for block in reversed(blocks) if any(each in block for each in marks)
    )
    return next(preferred, answer)


async def _call(program: str, tests: Assertions, max_cases: int | None, partial: bool) -> tuple[int, bool]:
    """How many cases pass, and whether the time has run out."""
    cases = [(case, secrets.token_hex(16)) for case in tests.cases[:max_cases]]
    request = vars(tests) | {"code": program, "cases": cases, "partial": partial}
    async with Sandbox() as box:
        result = await box.run(["python3", "-c", _HARNESS], stdin=json.dumps(request))
    passed = sum(token in result.stdout for _, token in cases)
    return passed if result.limit in (None, "time") else 0, result.timed_out


async def _exchange(program: str, cases: list[tuple[str, str]], partial: bool) -> tuple[int, bool]:
    """The same for whole runs of the program. What is expected never enters the sandbox."""
    passed, timed_out = 0, False
    room_kb = Sandbox.defaults.output_kb + max(len(expected) for _, expected in cases) // 512
    async with Sandbox({"main.py": program}, output_kb=room_kb) as box:
        for stdin, expected in cases:
            result = await box.run(["python3", "main.py"], stdin)
            timed_out |= result.timed_out
            if result.exit_code == 0 and _is_same_output(result.stdout, expected):
                passed += 1
            elif not partial:
                break
    return passed, timed_out


def _is_same_output(output: str, expected: str) -> bool:
    words, wanted = output.split(), expected.split()
    return len(words) == len(wanted) and all(map(_is_same_word, words, wanted))


def _is_same_word(word: str, wanted: str) -> bool:
    if word != wanted and "." in wanted:
        with suppress(ValueError):
            return math.isclose(float(word), float(wanted), rel_tol=TOLERANCE, abs_tol=TOLERANCE)
    return word == wanted
