"""The built-in grader `code`. It is an ordinary function in verl's contract."""

import json
import math
import re
import secrets
from collections.abc import Iterable
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any

from models.errors import UserError
from rlhf.chat.messages import text_of
from rlhf.rewards.code.problems import TOLERANCE, Assertions, Exchanges, tests_of
from rlhf.sandbox.box import Sandbox

if TYPE_CHECKING:
    from rlhf.data.prompts import Prompt

_HARNESS = Path(__file__).with_name("harness.py").read_text()
_FENCE = re.compile(r"^[ \t]*```.*\n?|```(?:python3?|py)[ \t]*\n|```[ \t]*$", re.MULTILINE | re.IGNORECASE)
_READS, _DEFINES = r"\binput\(|\bstdin\b|\b(open|read)\(0\b", r"\bdef \w+\("
# As on a judge, the input is a file. Of a pipe, `os.read(0, ...)` gets a part, and `os.fstat(0)` no size.
_ON_A_FILE = ["/bin/sh", "-c", "exec python3 main.py < .stdin"]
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
        passed, timed_out = await _call(program_in(solution_str, tests.called), tests, max_cases, partial)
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
    """The last block of Python that defines one of the names, or without names the last that reads input.

    Failing that, it is the last that defines any function, names its language, or does neither, or else the
    whole response. Models often end with a block that only tests the program, calls it or shows its output.
    """
    answer = response.rpartition("</think>")[2]
    if answer.lstrip().startswith("<think>"):  # never closed, so its code is a draft
        return ""
    blocks = _blocks_of_python(answer)[::-1]
    wanted = rf"\b(def|class) ({'|'.join(map(re.escape, names))})\b" if names else _READS
    preferred = (block for mark in (wanted, _DEFINES) for _, block in blocks if re.search(mark, block))
    others = (block for _, block in sorted(blocks, key=lambda each: not each[0]))
    return next(chain(preferred, others), answer)


def _blocks_of_python(answer: str) -> list[tuple[str, str]]:
    """Each block's language, if it names one, and its code without the indentation of its fence."""
    fences, (before, *parts) = _FENCE.findall(answer), _FENCE.split(answer)
    languages = [fence.strip(" \t\r\n`").lower() for fence in fences]
    only_closes = languages[:1] == [""] and languages[1:2] != [""]
    if only_closes and before.strip() and not before.rstrip().endswith(":"):  # the prompt has opened it
        fences, languages, parts = ["```", *fences], ["python", *languages], [before, *parts]
    return [
        (language, re.sub(rf"(?m)^[ \t]{{0,{fence.index('`')}}}", "", part))
        for fence, language, part in zip(fences[::2], languages[::2], parts[::2], strict=True)
        if language in _PYTHON
    ]


async def _call(program: str, tests: Assertions, max_cases: int | None, partial: bool) -> tuple[int, bool]:
    """How many cases pass, and whether the time has run out."""
    cases = [(case, secrets.token_hex(16)) for case in tests.cases[:max_cases]]
    request = vars(tests) | {"code": program, "cases": cases, "partial": partial}
    async with Sandbox(max_processes=max(2, Sandbox.defaults.max_processes)) as box:  # one is the tests'
        result = await box.run(["python3", "-c", _HARNESS], stdin=json.dumps(request))
    passed = sum(token in result.stdout for _, token in cases)
    return passed if result.limit in (None, "time") else 0, result.timed_out


async def _exchange(program: str, cases: list[tuple[str, str]], partial: bool) -> tuple[int, bool]:
    """The same for whole runs of the program. What is expected never enters the sandbox."""
    passed, timed_out = 0, False
    room_kb = Sandbox.defaults.output_kb + max(len(expected) for _, expected in cases) // 512
    async with Sandbox({"main.py": program}, output_kb=room_kb) as box:
        for stdin, expected in cases:
            await box.write(".stdin", stdin)
            result = await box.run(_ON_A_FILE)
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
