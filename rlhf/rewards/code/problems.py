"""From a row to its tests: HumanEval's, MBPP's, and verl's inputs and outputs."""

import ast
import builtins
import json
import re
import sys
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

_FORMS = (
    "the columns `test` and `entry_point`, the column `test_list`, or an answer that holds assertions or "
    "JSON with `inputs` and `outputs`"
)
# Programs for a `fn_name` are written for judges that have imported these.
_USUAL_IMPORTS = """\
import bisect, collections, functools, heapq, itertools, math, re, string, sys
from collections import *
from typing import *
"""
# Some data sets wrap each expected result in a list.
_CALLING = """
import json as _json

def _returns(_name, _arguments, _expected):
    try:
        _function = getattr(Solution(), _name)
    except (NameError, AttributeError):
        _function = eval(_name)
    _result = _json.loads(_json.dumps(_function(*_json.loads(_arguments))))
    return _json.loads(_expected) in (_result, [_result])
"""
_RUNNING = ast.Assert, ast.For, ast.While, ast.With, ast.Try


@dataclass(frozen=True)
class Assertions:
    """Tests that call the program's functions."""

    cases: list[str]  # each is code that raises if the program is wrong
    setup: str = ""  # code that runs before them
    under_test: tuple[str, ...] = ()  # the program's names, even if Python or the setup has them too
    preamble: str = ""  # code that the program follows, or continues


@dataclass(frozen=True)
class Exchanges:
    """Tests that run the whole program, once for each case."""

    cases: list[tuple[str, str]]  # standard input, and the expected output


def tests_of(ground_truth: Any, row: Any, prompt: str) -> Assertions | Exchanges:
    """Raises `ValueError` if the row has no tests, or has such as would pass whatever the program does."""
    row = row if isinstance(row, dict) else {}
    if row.get("test_list"):
        setup = [*(row.get("test_imports") or ()), row.get("test_setup_code") or ""]
        return _assertions(row["test_list"], "\n".join(setup))
    if row.get("test") and (name := row.get("entry_point")):
        stub, call = _stub_in(prompt, name), f"\ncheck({name})" if "def check(" in row["test"] else ""
        tests = _assertions([row["test"] + call], stub)
        return Assertions(tests.cases, tests.setup, (name,), stub)
    answer = row.get("input_output") or row.get("test") or ground_truth
    with suppress(ValueError, TypeError):
        answer = json.loads(answer)
    if isinstance(answer, dict) and any(answer.get("assert_case") or ()):
        return _assertions(answer["assert_case"])
    if isinstance(answer, dict) and answer.get("inputs"):
        return _inputs_and_outputs(answer["inputs"], answer.get("outputs") or [], answer.get("fn_name"))
    if answer and isinstance(answer, str | list):
        return _assertions([answer] if isinstance(answer, str) else answer)
    raise ValueError(f"it has no tests. They are {_FORMS}")


def _assertions(cases: list[str], setup: str = "") -> Assertions:
    try:
        trees = [ast.parse(each) for each in (setup, *cases)]
    except (SyntaxError, TypeError) as error:
        raise ValueError(f"its tests are not Python: {error}. They are {_FORMS}") from None
    cases = [_with_calls(case, tree) for case, tree in zip(cases, trees[1:], strict=True)]
    nodes = [node for tree in trees for node in ast.walk(tree)]
    called = [
        each.func.id for each in nodes if isinstance(each, ast.Call) and isinstance(each.func, ast.Name)
    ]
    bases = {
        each.value.id
        for each in nodes
        if isinstance(each, ast.Attribute) and isinstance(each.value, ast.Name)
    }
    # Tests rely on the program's imports, but must not get its `math.isclose`.
    modules = sorted((bases & sys.stdlib_module_names).difference(called))
    imports = "".join(f"try: import {name}\nexcept ImportError: pass\n" for name in modules)
    if any("random" in each for each in cases):
        imports += "__import__('random').seed(0)\n"
    # One of MBPP's functions is called `sum`.
    under_test = tuple(called[:1]) if all(hasattr(builtins, name) for name in called) else ()
    return Assertions(cases, imports + setup, under_test)


def _with_calls(case: str, tree: ast.Module) -> str:
    """The case, with a call of each `test_*` function if it runs nothing by itself."""
    for node in tree.body:
        if isinstance(node, _RUNNING) or (isinstance(node, ast.Expr) and isinstance(node.value, ast.Call)):
            return case
    names = [
        node.name for node in tree.body if isinstance(node, ast.FunctionDef) and node.name.startswith("test")
    ]
    if not names:
        raise ValueError(f"its test {case!r:.80} asserts nothing. Tests are {_FORMS}")
    return case + "".join(f"\n{name}()" for name in names)


def _inputs_and_outputs(inputs: list, outputs: list, name: str | None) -> Assertions | Exchanges:
    if len(inputs) != len(outputs):
        raise ValueError(f"it has {len(inputs)} inputs and {len(outputs)} outputs")
    if not name:
        return Exchanges(
            [(_lines(given), _lines(wanted)) for given, wanted in zip(inputs, outputs, strict=True)]
        )
    cases = []
    for arguments, result in zip(inputs, outputs, strict=True):
        if isinstance(arguments, str):  # a line of JSON for each argument
            arguments = [json.loads(line) for line in arguments.split("\n") if line.strip()]
            with suppress(ValueError, TypeError):
                result = json.loads(result)
        cases.append(f"assert _returns({name!r}, {json.dumps(arguments)!r}, {json.dumps(result)!r})")
    return Assertions(cases, _CALLING, (name,), _USUAL_IMPORTS)


def _lines(text: Any) -> str:
    return "\n".join(map(str, text)) if isinstance(text, list) else str(text)


def _stub_in(prompt: str, name: str) -> str:
    """The longest code in a prompt that begins the function `name`, with its imports and helpers; or none."""
    definition = prompt.rfind(f"def {name}(")
    for start in re.finditer(
        r"\b(from |import |class |def |\w+ = )", prompt[: definition + 4] if definition >= 0 else ""
    ):
        lines = prompt[start.start() :].split("\n")
        while f"def {name}(" in (stub := "\n".join(lines).rstrip()):
            stub += "\n    pass\n" if stub.endswith(":") else "\n"
            try:
                ast.parse(stub)
                return stub
            except (SyntaxError, ValueError) as error:  # words may follow the code
                del lines[min(getattr(error, "lineno", None) or 1, len(lines)) - 1 :]
    return ""
