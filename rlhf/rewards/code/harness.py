"""The script that runs a problem's tests inside the sandbox. It is sent as text, and suits Python 3.8.

The program runs in a child, which is forked before the tests are read and so has no copy of them. The tests
call it over pipes that carry plain data, and print a secret token for each case that passes. So the program
cannot read what is expected, cannot print or exit its way to a pass, and has no say in a comparison.
"""

from __future__ import annotations

import sys

WORK = sys.path.pop(0) if __name__ == "__main__" else ""  # the tests import nothing that the program writes

import builtins  # noqa: E402
import ctypes  # noqa: E402
import json  # noqa: E402
import operator  # noqa: E402
import os  # noqa: E402

TYPE_CHECKING = False  # `typing` takes as long to import as a problem takes to test
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import IO, Any

_PR_SET_DUMPABLE = 4
_COLLECTIONS = {kind.__name__: kind for kind in (tuple, set, frozenset, bytes, bytearray)}
_NUMBERS = {"complex": "builtins", "Fraction": "fractions", "Decimal": "decimal"}  # they travel as text
_OPERATIONS: dict[str, Callable] = {
    "call": lambda function, options, *arguments: function(*arguments, **options),
    "getitem": operator.getitem,
    **{each.__name__: each for each in (getattr, setattr, bool, len, list, str)},
}


def encode(value: Any, number_of: Callable[[Any], int]) -> Any:
    """The value as JSON. A subclass becomes its built-in type, and any other object a number."""
    kind = type(value)
    if kind.__module__ == "numpy" and hasattr(value, "tolist"):
        return encode(value.tolist(), number_of)
    if value is None or isinstance(value, (int, float, str)):
        return value
    if isinstance(value, list):
        return [encode(each, number_of) for each in value]
    if isinstance(value, dict):
        return {"dict": encode([list(pair) for pair in value.items()], number_of)}
    for name, collection in _COLLECTIONS.items():
        if isinstance(value, collection):
            return {name: encode(list(value), number_of)}
    return {kind.__name__: str(value)} if kind.__name__ in _NUMBERS else {"object": number_of(value)}


def decode(data: Any, object_of: Callable[[int], Any]) -> Any:
    if isinstance(data, list):
        return [decode(each, object_of) for each in data]
    if not isinstance(data, dict):
        return data
    ((name, content),) = data.items()
    if name == "object":
        return object_of(content)
    if name in _NUMBERS:
        return getattr(__import__(_NUMBERS[name]), name)(str(content))
    return (dict if name == "dict" else _COLLECTIONS[name])(decode(content, object_of))


def send(pipe: IO[str], message: Any) -> None:
    print(json.dumps(message), file=pipe, flush=True)


def run_program(requests: IO[str], replies: IO[str]) -> None:
    """The child: load the program, and do what the tests ask of its objects."""
    for descriptor in 0, 1, 2:
        os.dup2(os.open(os.devnull, os.O_RDWR), descriptor)
    sys.path.insert(0, WORK)
    preamble, code = json.loads(requests.readline())
    program = sys.modules["solution"] = type(sys)("solution")
    try:
        parts = [compile(each, "solution.py", "exec", dont_inherit=True) for each in (preamble, code)]
    except SyntaxError:  # it continues the preamble's last function
        parts = [compile(preamble + code, "solution.py", "exec", dont_inherit=True)]
    for part in parts:
        exec(part, vars(program))
    objects: list[Any] = [program]
    numbers = {id(program): 0}

    def number_of(value: Any) -> int:
        if numbers.setdefault(id(value), len(objects)) == len(objects):
            objects.append(value)
        return numbers[id(value)]

    for line in requests:
        operation, *arguments = decode(json.loads(line), objects.__getitem__)
        try:
            reply = encode([None, _OPERATIONS[operation](*arguments), arguments], number_of)
        except Exception as error:
            kind = next(each for each in type(error).__mro__ if each.__module__ == "builtins")
            reply = [kind.__name__, str(error), []]
        send(replies, reply)


class Program:
    """The child, as the tests see it."""

    def __init__(self, requests: IO[str], replies: IO[str]) -> None:
        self.requests, self._replies, self.calls = requests, replies, 0
        self._objects: dict[int, Remote] = {}

    def object_of(self, number: int) -> Remote:
        return self._objects.setdefault(number, Remote(self, number))

    def ask(self, operation: str, *arguments: Any) -> Any:
        self.calls += operation == "call"
        request = encode([operation, *arguments], lambda remote: vars(remote)["_number"])
        try:
            send(self.requests, request)
            error, result, afterwards = decode(json.loads(self._replies.readline()), self.object_of)
        except Exception:
            os._exit(1)  # it has ended or talks nonsense, which no test may take for an expected error
        if error:
            kind = getattr(builtins, str(error), None)
            raise (kind if isinstance(kind, type) and issubclass(kind, Exception) else Exception)(str(result))
        for ours, theirs in zip(arguments, afterwards):  # noqa: B905 (a program may work in place)
            if type(ours) is type(theirs) and isinstance(ours, (list, dict, set)) and ours != theirs:
                ours.clear()
                ours.extend(theirs) if isinstance(ours, list) else ours.update(theirs)
        return result


class Remote:
    """A function or another object of the program's. It equals only itself."""

    def __init__(self, program: Program, number: int) -> None:
        vars(self).update(_ask=program.ask, _number=number)

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        return self._ask("call", self, options, *arguments)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):  # libraries look for such hooks, which would let the program compare
            raise AttributeError(name)
        return self._ask("getattr", self, name)

    def __setattr__(self, name: str, value: Any) -> None:
        self._ask("setattr", self, name, value)

    def __getitem__(self, key: Any) -> Any:
        return self._ask("getitem", self, key)

    def __iter__(self) -> Any:
        return iter(self._ask("list", self))

    def __bool__(self) -> bool:
        return self._ask("bool", self)

    def __len__(self) -> int:
        return self._ask("len", self)

    def __str__(self) -> str:
        return self._ask("str", self)


def run_tests(program: Program) -> None:
    """The parent. A name that neither the tests nor Python define is the program's."""

    class Names(dict):
        def __missing__(self, name: str) -> Any:
            try:
                return program.ask("getattr", program.object_of(0), name)
            except AttributeError:
                raise KeyError(name) from None

    ctypes.CDLL(None).prctl(_PR_SET_DUMPABLE, 0, 0, 0, 0)  # which closes our memory to the child
    tests = json.load(sys.stdin)
    send(program.requests, [tests["preamble"], tests["code"]])
    sys.modules["solution"] = program.object_of(0)  # type: ignore[assignment]
    names = {"__builtins__": Names(vars(builtins)), "__name__": "tests"}
    exec(tests["setup"], names)
    for name in tests["under_test"]:
        names.pop(name, None)
        names["__builtins__"].pop(name, None)  # type: ignore[attr-defined]
    for case, token in tests["cases"]:
        calls = program.calls
        try:
            exec(case, names)
        except Exception:
            if tests["partial"]:
                continue
            return
        if program.calls > calls:  # else it has tested nothing
            print(token, flush=True)


def main() -> None:
    getattr(sys, "set_int_max_str_digits", int)(0)
    (their_requests, requests), (replies, their_replies) = os.pipe(), os.pipe()
    if os.fork():
        os.close(their_requests)
        os.close(their_replies)
        run_tests(Program(os.fdopen(requests, "w"), os.fdopen(replies)))
    else:
        os.close(requests)
        os.close(replies)
        run_program(os.fdopen(their_requests), os.fdopen(their_replies, "w"))
    os._exit(0)


if __name__ == "__main__":
    main()
