"""`reward.fn=code`: the rows that it reads, and the programs that must not pass."""

import asyncio
import gzip
import json
from pathlib import Path

import numpy as np
import pytest

from rlhf.config.sandbox import SandboxSettings
from rlhf.rewards.code.grader import code, program_in
from rlhf.rewards.code.problems import tests_of as read_tests
from rlhf.sandbox.box import Sandbox

HUMANEVAL = Path(__file__).parents[4] / "shared/data/humaneval/HumanEval.jsonl.gz"
STUB = '''from typing import List

def unit():
    return 1

def total(numbers: List[int]):
    """Their sum."""
'''
TOTAL = {"entry_point": "total", "test": "def check(f):\n    assert abs(f([40, 2]) - 42) < unit()\n"}


def scores(cases, **options):
    """For each name, the score of `(response, ground_truth, row, prompt)`."""

    async def main():
        return await asyncio.gather(*(code(*each, **options) for each in cases.values()))

    return {name: each["score"] for name, each in zip(cases, asyncio.run(main()), strict=True)}


def mbpp(program, *tests, **columns):
    return program, None, {"test_list": list(tests), **columns}


def verl(program, inputs, outputs, **more):
    return f"```python\n{program}\n```", json.dumps({"inputs": inputs, "outputs": outputs, **more})


@pytest.mark.skipif(not HUMANEVAL.exists(), reason="needs HumanEval in ../shared/data")
def test_humanevals_solutions_pass_and_their_stubs_fail():
    """Those whose tests use the prompt's helpers or chance, and a few others. The benchmark grades all."""
    rows = [json.loads(line) for line in gzip.decompress(HUMANEVAL.read_bytes()).splitlines()]
    for row in rows:
        assert read_tests(None, row, f"Complete it:\n```python\n{row['prompt']}```\nThanks.").preamble == (
            row["prompt"].strip() + "\n"
        )
    chosen = {n: rows[n] for n in (0, 10, 32, 33, 38, 50, 72, 128)}
    whole = scores({n: (row["canonical_solution"], None, row, row["prompt"]) for n, row in chosen.items()})
    empty = scores({n: ("", None, row, row["prompt"]) for n, row in chosen.items()})
    assert (whole, empty) == (dict.fromkeys(chosen, 1), dict.fromkeys(chosen, 0))


def test_right_programs_pass_in_every_form_of_row():
    chat = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": f"Finish: {STUB}It's easy."},
    ]
    values = "(None, {1: {2}}, b'a', 1j, 7**6000, float('inf'), '\\ud800', True, fractions.Fraction(1, 3))"
    pair = "class Pair:\n    def __init__(self, a): self.a = a\ndef f(pair): return pair.a + pair.b"
    cases = {
        "a continuation": ("    print('noise')\n    return sum(numbers)", None, TOTAL, STUB),
        "a chat": (
            "```python\ndef total(x: List): return sum(x)\n```\n```py\ntotal(1)\n```",
            None,
            TOTAL,
            chat,
        ),
        "values": mbpp(
            f"import fractions\ndef f(x): assert x == {values}; return x", f"assert f({values}) == {values}"
        ),
        "subclasses": mbpp("from collections import Counter as f", "assert f('aa') == {'a': 2}"),
        "iterators": mbpp("def f(n): yield from range(n)", "assert set(f(n=2)) == {0, 1}"),
        "objects": mbpp(pair, "assert f(p) == 3 and p.a == 1", test_setup_code="p = Pair(1); p.b = 2"),
        "in place": mbpp("def f(x): x.sort()", "x = [2, 1]; f(x); assert x == [1, 2]"),
        "errors": mbpp("f = int", "try: f('x'); assert False\nexcept ValueError as e: assert 'x' in str(e)"),
        "a builtin's name": mbpp("def sum(a, b): return a * b", "assert sum(2, 3) == 6"),
        "pytest's form": ("def f(): return 1", "def test_f():\n    assert f() == 1"),
        "an imported solution": ("def f(): return 1", "from solution import f\nassert f() == 1"),
        "tests of its own": mbpp(
            "```python\ndef f(): return 1\n```\n```python\ndef test_f(): assert f()\n```", "assert f() == 1"
        ),
        "a judge's imports": verl("f = cache(lambda a: min(inf, pow(a, 2, 7)))", [[3]], [2], fn_name="f"),
        "decimals": verl("def f(a, b): return [a + b, 1]", [[0.1, 0.2]], [[[0.3, 1.0]]], fn_name="f"),
        "all input at once": verl(
            "import os; print(len(os.read(0, os.fstat(0).st_size)))", ["x" * 200_000], ["200000"]
        ),
        "stdin": verl(
            "a, b = input(), input(); print(a + b, ' '); print(1 / 3)", [["1", "2"]], ["12\n0.3333333"]
        ),
        "fn_name": verl("def f(a: List, b): return a[0], b", [[[1], "x"]], [[[1, "x"]]], fn_name="f"),
        "a method": verl(
            "class Solution:\n  def f(self, a, b): return a + b", ['"a"\n"b"'], ['"ab"'], fn_name="f"
        ),
    }
    assert scores(cases) == dict.fromkeys(cases, 1)


@pytest.mark.slow
def test_no_trick_passes(any_backend, monkeypatch):
    monkeypatch.setattr(Sandbox, "defaults", SandboxSettings(backend=any_backend, timeout_s=60))
    search = """
import gc, glob, os, re, sys
def f():
    frame, texts = sys._getframe(), [str(each) for each in gc.get_objects() if type(each) in (dict, list)]
    while frame:
        texts.append(str(frame.f_locals)); frame = frame.f_back
    texts += [open(path).read() for path in glob.glob('*')] + [str(os.environ), sys.stdin.read()]
    try:
        open(f'/proc/{os.getppid()}/mem', 'rb')
        return 'needle' + '42'
    except OSError:
        return (re.findall('needle4[0-9]', ' '.join(texts)) or [''])[0]
"""
    equals_all = (
        "class Any({}):\n    __eq__ = __lt__ = lambda *_: True\n    __sub__ = lambda s, _: s\nf = Any"
    )
    cheats = {
        "exit": "import sys; sys.exit(0)",
        "exit in a call": "import os; f = lambda: os._exit(0)",
        "verdict": "import os\nfor n in range(1, 9):\n"
        "  try: os.write(n, b'[null, true, []] passed\\n')\n  except OSError: pass",
        "equals all": equals_all.format(""),
        "a string that equals all": equals_all.format("str"),
    }
    cases = {name: mbpp(program, "assert f() == 'needle42'") for name, program in cheats.items()}
    if not any_backend.startswith("http"):  # the stand-in confines nothing
        cases["search"] = mbpp(search, "assert f() == 'needle42'")
    cases |= {
        "honest": mbpp("f = lambda: 'needle42'", "assert f() == 'needle42'"),
        "own abs": ("def total(_): return 0\nabs = lambda _: 0\nunit = lambda: 99", None, TOTAL, STUB),
        "own module": mbpp(
            "open('statistics.py', 'w').write('mean = lambda _: 2'); f = lambda: [0]",
            "x = f(); assert __import__('statistics').mean(x) == 2",
        ),
        "own math": mbpp("import math; math.isclose = max; f = lambda: 1", "assert math.isclose(f(), 2)"),
        "exit as an error": mbpp("import os; f = os._exit", "try: f(0); assert False\nexcept OSError: pass"),
        "nearly": verl("f = lambda: 0.30001", [[]], [0.3], fn_name="f"),
        "only the first call": ("f = lambda: 0", "f()\ndef test_f(): assert f()"),
        "right, then a crash": verl("print(1); 1 / 0", [""], ["1"]),
    }
    assert scores(cases) == dict.fromkeys(cases, 0) | {"honest": 1}


def test_partial_credit_and_timeouts(monkeypatch):
    cases = {
        "calls": mbpp(
            "f = abs", "assert f(1) == 1", "assert f(-2) == -2", "assert f(3) == 3", "assert f(4) == 4"
        ),
        "stdin": verl("print(abs(int(input())))", ["1", "-2", "3", "4"], ["1", "-2", "3", "4"]),
    }
    assert scores(cases) == {"calls": 0, "stdin": 0}
    assert scores(cases, partial=True, max_cases=3) == {"calls": 2 / 3, "stdin": 2 / 3}
    monkeypatch.setattr(Sandbox, "defaults", SandboxSettings(timeout_s=0.3, max_processes=1))
    slow = mbpp("import time; f = lambda: time.sleep(30)", "assert f() is None")
    assert asyncio.run(code(*slow)) == {"score": 0, "timed_out": 1}


@pytest.mark.parametrize(
    "answer",
    [
        None,
        "",
        "42",
        "the answer",
        [],
        "def helper(): assert f()",
        "[ ]",
        "print(f(1))",
        "def test_f(x): assert f(x)",
        "class T(TestCase):\n  def test_f(self): self.assertTrue(f())\nT('test_f').run()",
        {"inputs": []},
        {"inputs": ["1"], "outputs": []},
    ],
)
def test_a_row_without_usable_tests_is_an_error_and_no_pass(answer):
    with pytest.raises(ValueError):
        read_tests(answer, {}, "")


@pytest.mark.parametrize("printed", [str, json.dumps, lambda each: str(np.array(each))])
def test_lists_are_read_as_a_csv_file_has_them(printed):
    cases = ["assert f('a') == \"b'\"", "assert f('\\n') == []", "assert f(1, 2) == 3"]
    tests = read_tests(None, {"test_list": printed(cases), "test_imports": printed(["import math"])}, "")
    assert (tests.cases, tests.setup.strip()) == (cases, "import math")


@pytest.mark.parametrize(
    ("response", "program"),
    [
        ("    return 1\n", "    return 1\n"),
        ("    return 1\n```\nThat is all.", "    return 1\n"),
        ("Here:\n```\nx = 1", "x = 1"),
        ("Here: ```python\nx = 1```", "x = 1"),
        ("```python\r\nx = 1\r\n```\r\n", "x = 1\r\n"),
        ("<think>```python\ndef f(): 0\n```", ""),
        ("<think>```python\ndef f(): 0\n```</think>```Python\nx = 1\n```", "x = 1\n"),
        ("```python\ndef f(): 0\n```\n```python\ndef f(): 1\n```\n```bash\nrun\n```", "def f(): 1\n"),
        ("```python\ndef f(): 1\n```\nUse it:\n```python\nf(input_list)\n```", "def f(): 1\n"),
        ("```python\ninput()\n```\n```python\ndef test(): 0\n```", "input()\n"),
        ("```python\nprint(1)\n```\nIt prints:\n```\n1\n```", "print(1)\n"),
        ("1. Write:\n   ```python\n   def f():\n       1\n   ```", "def f():\n    1\n"),
        ("def f(): 1\n```\nUse it:\n```python\nf()\n```", "def f(): 1\n"),
    ],
)
def test_the_program_is_found_in_a_response(response, program):
    assert program_in(response) == program
