"""From a row to its tests: HumanEval's, MBPP's, and verl's inputs and outputs."""

import ast
import builtins
import json
import re
import sys
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, TypeGuard

TOLERANCE = 1e-6  # for a number whose expected form has a decimal point
_FORMS = (
    "the columns `test` and `entry_point`, the column `test_list`, or an answer that holds assertions or "
    "JSON with `inputs` and `outputs`"
)
# Programs for a `fn_name` are written for judges that have imported these.
_USUAL_IMPORTS = """\
from typing import *
from bisect import *
from collections import *
from functools import *
from heapq import *
from itertools import *
from math import *
from builtins import pow
import bisect, collections, copy, functools, heapq, itertools, math, operator, random, re, string, sys
"""
# Some data sets wrap each expected result in a list.
_CALLING = f"""
import json as _json, math as _math

class _Near(float):
    def __eq__(self, other):
        return _math.isclose(self, other, rel_tol={TOLERANCE}, abs_tol={TOLERANCE})

def _returns(_name, _arguments, _expected):
    try:
        _function = getattr(Solution(), _name)
    except (NameError, AttributeError):
        _function = eval(_name)
    _result = _json.loads(_json.dumps(_function(*_json.loads(_arguments))))
    return _json.loads(_expected, parse_float=_Near) in (_result, [_result])
"""
_STRING = re.compile(r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+\"""")
_RUNNING = ast.Assert, ast.For, ast.While, ast.With, ast.Try


@dataclass(frozen=True)
class Assertions:
    """Tests that call the program's functions."""

    cases: list[str]  # each is code that raises if the program is wrong
    setup: str = ""  # code that runs before them
    under_test: tuple[str, ...] = ()  # the program's names, even if Python or the setup has them too
    preamble: str = ""  # code that the program follows, or continues
    called: tuple[str, ...] = ()  # names by which the program is told from a response's other code


@dataclass(frozen=True)
class Exchanges:
    """Tests that run the whole program, once for each case."""

    cases: list[tuple[str, str]]  # standard input, and the expected output


def tests_of(ground_truth: Any, row: Any, prompt: str) -> Assertions | Exchanges:
    """Raises `ValueError` if the row has no tests, or has such as would pass whatever the program does."""
    row = row if isinstance(row, dict) else {}
    if row.get("test_list"):
        setup = [*_listed(row.get("test_imports") or []), row.get("test_setup_code") or ""]
        return _assertions(_listed(row["test_list"]), "\n".join(setup))
    if row.get("test") and (name := row.get("entry_point")):
        stub, call = _stub_in(prompt, name), f"\ncheck({name})" if "def check(" in row["test"] else ""
        tests = _assertions([row["test"] + call], stub)
        return replace(tests, under_test=(name,), preamble=stub, called=(name,))
    answer = row.get("input_output") or row.get("test") or ground_truth
    with suppress(ValueError, TypeError):
        answer = json.loads(answer)
    if isinstance(answer, dict) and any(answer.get("assert_case") or ()):
        return _assertions(answer["assert_case"])
    if isinstance(answer, dict) and answer.get("inputs"):
        return _inputs_and_outputs(answer["inputs"], answer.get("outputs") or [], answer.get("fn_name"))
    if answer and isinstance(answer, str | list):
        return _assertions(_listed(answer))
    raise ValueError(f"it has no tests. They are {_FORMS}")


def _listed(code: str | list[str]) -> list[str]:
    """A list, or one text as a list. A CSV file has a list as Python, JSON or NumPy prints it."""
    if not isinstance(code, str):
        return code
    if not re.fullmatch(r"\[[\s,]*\]\s*", _STRING.sub("", code)):
        return [code]
    try:
        return [ast.literal_eval(each) for each in _STRING.findall(code)]
    except SyntaxError as error:
        raise ValueError(f"its list of tests cannot be read: {error}") from None


def _assertions(cases: list[str], setup: str = "") -> Assertions:
    if not cases:
        raise ValueError(f"it has no tests. They are {_FORMS}")
    try:
        trees = [ast.parse(each) for each in (setup, *cases)]
    except (SyntaxError, TypeError) as error:
        raise ValueError(f"its tests are not Python: {error}. They are {_FORMS}") from None
    cases = [_with_calls(case, tree, setup) for case, tree in zip(cases, trees[1:], strict=True)]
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
    others = tuple(name for name in dict.fromkeys(called) if not hasattr(builtins, name))
    under_test = () if others else tuple(called[:1])
    return Assertions(cases, imports + setup, under_test, called=others or under_test)


def _with_calls(case: str, tree: ast.Module, setup: str) -> str:
    """The case, with a call of each `test_*` function that it only defines."""
    used = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}
    names, runs = [], False
    for node in tree.body:
        runs |= isinstance(node, _RUNNING) or (
            isinstance(node, ast.Expr) and isinstance(node.value, ast.Call)
        )
        if isinstance(node, ast.ClassDef) and any(map(_is_test, node.body)):
            raise ValueError(f"its tests in the class {node.name} need a runner. Tests are {_FORMS}")
        if _is_test(node) and node.name not in used:
            if len(node.args.args) > len(node.args.defaults):
                raise ValueError(f"its test {node.name} takes arguments. Tests are {_FORMS}")
            names.append(node.name)
    if not ((runs or names) and re.search("assert|raise", setup + case)):
        raise ValueError(f"its test {case!r:.80} asserts nothing. Tests are {_FORMS}")
    return case + "".join(f"\n{name}()" for name in names)


def _is_test(node: ast.stmt) -> TypeGuard[ast.FunctionDef]:
    return isinstance(node, ast.FunctionDef) and node.name.startswith("test")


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
    return Assertions(cases, _CALLING, (name,), _USUAL_IMPORTS, (name,))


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
