"""After an upgrade of vLLM, this names whatever has moved of what we use."""

import ast
import inspect
import re
import textwrap
from functools import cache
from pkgutil import resolve_name

import pytest

from rlhf.packages import ROOT
from workers import vllm_internals
from workers.vllm_internals import HOMES, MEMBERS

TABLE = vllm_internals.__name__
NAMES = [name for names in HOMES.values() for name in names.split()]
# `models` cannot import from `workers`. `python -m tests.compile_kernels` checks this one's two imports.
EXCEPTION = "models/kernels/flash.py"


@cache
def sources():
    """Our modules that have to do with vLLM."""
    files = (file for package in ("rlhf", "workers", "models") for file in (ROOT / package).rglob("*.py"))
    texts = {str(file.relative_to(ROOT)): file.read_text("utf-8") for file in files}
    return {name: text for name, text in texts.items() if "vllm" in text.lower()}


def imports(tree):
    """Each name that an import binds, with its dotted path."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from ((each.asname or each.name, each.name) for each in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from ((each.asname or each.name, f"{node.module}.{each.name}") for each in node.names)


def has(owner, member):
    """Also a field, or what a method of the class stores on its objects."""
    kinds = [each for each in getattr(owner, "__mro__", ()) if each.__module__.startswith("vllm")]
    return hasattr(owner, member) or any(member in stored_by(each) for each in kinds)


@cache
def stored_by(kind):
    nodes = ast.walk(ast.parse(textwrap.dedent(inspect.getsource(kind))))
    stored = (x for x in nodes if isinstance(x, ast.Attribute) and isinstance(x.ctx, ast.Store))
    return {*inspect.get_annotations(kind), *(x.attr for x in stored if ast.unparse(x.value) == "self")}


def found(path):
    try:
        return resolve_name(path)
    except (ImportError, AttributeError):
        return None


def moved(source):
    """What a module imports, reaches by dots, calls or overrides, and vLLM does not have in that form."""
    tree = ast.parse(source)
    paths = {name: path for name, path in imports(tree) if path.startswith((f"{TABLE}.", "vllm."))}

    def path_of(node):
        root, dot, rest = ast.unparse(node).partition(".")
        return paths[root] + dot + rest if root in paths and re.fullmatch(r"[\w.]*", rest) else None

    yield from (path for path in paths.values() if found(path) is None)
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and (path := path_of(node.value)):
            if (owner := found(path)) is not None and not has(owner, node.attr):
                yield f"{path}.{node.attr}"
        elif isinstance(node, ast.Call) and (path := path_of(node.func)):
            if callable(function := found(path)) and not takes(function, node):
                yield f"the parameters of {path}"
        elif isinstance(node, ast.ClassDef) and node.bases and (path := path_of(node.bases[0])):
            methods = (each.name for each in node.body if isinstance(each, ast.FunctionDef))
            overriding = (name for name in methods if not name.startswith("_"))
            yield from (f"{path}.{name}" for name in overriding if not has(found(path), name))


def takes(function, call):
    """Whether it has a place for each argument that the call spells out."""
    positional = [each for each in call.args if not isinstance(each, ast.Starred)]
    keywords = {each.arg: each for each in call.keywords if each.arg}
    is_whole = len(positional) + len(keywords) == len(call.args) + len(call.keywords)
    try:
        signature = inspect.signature(function)
        (signature.bind if is_whole else signature.bind_partial)(*positional, **keywords)
    except TypeError:
        return False
    except ValueError:  # a built-in without a signature
        pass
    return True


@pytest.mark.slow
def test_vllm_has_all_that_we_use():
    gone = [
        f"{what}, in {name}" for name in sources() if name != EXCEPTION for what in moved(sources()[name])
    ]
    for kind, names in MEMBERS.items():
        owner = found(kind)
        gone += [kind] if owner is None else [f"{kind}.{x}" for x in names.split() if not has(owner, x)]
    assert not gone, "\n".join(sorted(set(gone)))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("planted", "named"),
    [
        ("from vllm.v1.engine import Gone", "vllm.v1.engine.Gone"),
        (f"from {TABLE} import FinishReason\nFinishReason.GONE", "FinishReason.GONE"),
        (f"from {TABLE} import rejection_sampler as theirs\ntheirs.gone = print", "rejection_sampler.gone"),
        (f"from {TABLE} import LoadConfig\nLoadConfig(gone=1)", "LoadConfig"),
        (f"from {TABLE} import Worker\nclass Ours(Worker):\n def gone(self): ...", "Worker.gone"),
    ],
)
def test_a_planted_move_is_named(planted, named):
    (what,) = moved(planted)
    assert what.endswith(named)


def test_only_the_table_imports_from_beneath_vllms_top_level():
    paths = {name: [path for _, path in imports(ast.parse(text))] for name, text in sources().items()}
    deep = {name for name, each in paths.items() for path in each if re.match(r"vllm\.(?!envs$)[a-z]", path)}
    assert deep == {EXCEPTION}
    used = {path.rpartition(".")[2] for each in paths.values() for path in each if path.startswith(TABLE)}
    assert sorted(NAMES) == sorted(used)


def classes_known_by_name(source):
    """The texts with which a module compares a `type(...).__name__`."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Match) and ast.unparse(node.subject).endswith(").__name__"):
            patterns = (each for case in node.cases for each in ast.walk(case.pattern))
            yield from (each.value for each in patterns if isinstance(each, ast.Constant))
        elif isinstance(node, ast.Compare) and ast.unparse(node.left).endswith(").__name__"):
            yield from (
                each.value for each in ast.walk(node.comparators[0]) if isinstance(each, ast.Constant)
            )


def test_the_table_has_each_class_that_we_know_by_name_and_no_member_that_we_do_not_use():
    files = (file for package in ("rollout", "cpu") for file in (ROOT / "workers" / package).glob("*.py"))
    texts = [file.read_text("utf-8") for file in files]
    named = {name for text in texts for name in classes_known_by_name(text)}
    assert named and named - {kind.rpartition(".")[2] for kind in MEMBERS} == set()
    words = set(re.findall(r"\w+", " ".join(texts)))
    assert {name for names in MEMBERS.values() for name in names.split()} - words == set()
