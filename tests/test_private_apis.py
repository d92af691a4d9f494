"""What an upgrade of torch, Megatron, vLLM, Ray or transformers may break lies in a few named modules."""

import ast
import re

import pytest

from rlhf.packages import ROOT

ALLOWED = {
    "models/automatic/conversion.py": "transformers' rules between stored and loaded weights",
    "models/automatic/layers.py": "torch's convolution, and an assertion that does not wait for the GPU",
    "models/automatic/meta_model.py": "how transformers builds a model and renames its stored weights",
    "models/kernels/flash.py": "FlashAttention's two passes, outside autograd",
    "models/kernels/sdpa.py": "the same for SDPA's kernel on a CPU",
    "models/parallel/accumulation.py": "stands in for Apex's fused gradients in Megatron",
    "models/parallel/compiled.py": "Dynamo's settings",
    "models/vision/tower.py": "transformers' choice of attention",
    "rlhf/chat/without_torch.py": "keeps transformers from importing torch in an agent's process",
    "workers/cluster/connection.py": "keeps a private Ray on loopback",
    "workers/cluster/heartbeat.py": "Ray's key-value store",
    "workers/cluster/placement.py": "Ray's resources for each node",
    "workers/cpu/engine_worker.py": "vLLM without CUDA",
    "workers/cpu/kernels.py": "vLLM without CUDA",
    "workers/cpu/latent.py": "vLLM without CUDA",
    "workers/cpu/layers.py": "vLLM without CUDA",
    "workers/cpu/megatron.py": "Megatron without CUDA",
    "workers/cpu/platform.py": "vLLM without CUDA",
    "workers/cpu/recurrent.py": "vLLM without CUDA",
    "workers/cpu/sparse_attention.py": "vLLM without CUDA",
    "workers/memory/rank_parameters.py": "pretends to be any rank, to count its parameters",
    "workers/rollout/architectures.py": "vLLM's model classes",
    "workers/rollout/core.py": "steps vLLM's engine core directly",
    "workers/rollout/gpu_worker.py": "mends vLLM's GPU worker",
    "workers/rollout/image_model.py": "gives vLLM's language models the features of images",
    "workers/rollout/loader.py": "vLLM's model loaders",
    "workers/rollout/reads.py": "torch's dispatcher, to see what vLLM's loaders read",
    "workers/rollout/sampler.py": "gives vLLM's older model runner the newer one's sampler",
    "workers/rollout/tool_parser.py": "vLLM's tool-call parsers",
    "workers/training/optimizer.py": "replaces the step of Megatron's optimizer",
}
LIBRARIES = ("torch", "megatron", "vllm", "ray", "transformers")
# Private without an underscore: vLLM promises only its top level.
INTERNAL = re.compile(
    r"(vllm\.(?!envs\b)[a-z]|workers\.vllm_internals\.|ray\.experimental"
    r"|transformers\.(conversion_mapping|core_model_loading)|.*\._(?!_))"
)
MOCK = re.compile(r"(unittest\.)?mock\b")
PUBLIC_IN_PYTHON = {"_asdict", "_current_frames", "_exit", "_fields", "_make", "_replace"}
METHODS = (ast.FunctionDef, ast.AsyncFunctionDef)
BY_NAME = ("getattr", "hasattr", "setattr", "delattr")


def is_of_a_library(path):
    return path.partition(".")[0] in LIBRARIES or path.startswith("workers.vllm_internals.")


def imported_names(tree):
    """Each name that an import binds, with the dotted path that it stands for."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from ((alias.asname or alias.name, alias.name) for alias in node.names)
            yield from ((alias.name.partition(".")[0],) * 2 for alias in node.names if not alias.asname)
        elif isinstance(node, ast.ImportFrom):
            yield from ((alias.asname or alias.name, f"{node.module}.{alias.name}") for alias in node.names)


def own_names(tree):
    """What a module's classes define, and what it stores on `self`."""
    for node in ast.walk(tree):
        if isinstance(node, ast.ClassDef):
            yield from (each.name for each in node.body if isinstance(each, METHODS))
            yield from (ast.unparse(each.target) for each in node.body if isinstance(each, ast.AnnAssign))
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
            yield from [node.attr] if ast.unparse(node.value) == "self" else []


def private_uses(source, ours=()):
    """The private names that a module uses, and what it patches. `ours` are members of our own classes.

    The type of a variable is unknown, so any private attribute that is not ours counts as a library's.
    """
    tree = ast.parse(source)
    imports, known = dict(imported_names(tree)), {*ours, *own_names(tree), *PUBLIC_IN_PYTHON}
    paths, uses = set(imports.values()), set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute):
            owner, name, is_patch = node.value, node.attr, not isinstance(node.ctx, ast.Load)
        elif isinstance(node, ast.Call) and ast.unparse(node.func) in BY_NAME:
            owner, name = node.args[0], getattr(node.args[1], "value", "")
            is_patch = ast.unparse(node.func) in ("setattr", "delattr")
        else:
            continue
        root, dot, rest = ast.unparse(owner).partition(".")
        path = f"{imports.get(root, '')}{dot}{rest}.{name}"
        paths.add(path)
        if is_patch and is_of_a_library(path):
            uses.add(path)
        elif re.match(r"_[^_]", str(name)) and name not in known:
            uses.add(name)
    of_libraries = filter(is_of_a_library, paths)
    return uses | set(filter(INTERNAL.match, of_libraries)) | set(filter(MOCK.match, paths))


def test_only_the_listed_modules_use_private_apis():
    files = [file for package in ("rlhf", "workers", "models") for file in (ROOT / package).rglob("*.py")]
    sources = {str(file.relative_to(ROOT)): file.read_text("utf-8") for file in files}
    ours = {name for source in sources.values() for name in own_names(ast.parse(source))}
    found = {name: uses for name, source in sources.items() if (uses := private_uses(source, ours))}
    assert {name: uses for name, uses in found.items() if name not in ALLOWED} == {}
    assert ALLOWED.keys() - found.keys() == set(), "these no longer need their place in the list"


@pytest.mark.parametrize(
    "planted",
    [
        "import torch\ntorch._C._host_emptyCache()",
        "import torch._dynamo as dynamo",
        "from ray._private import ray_constants",
        "def f():\n from megatron.core.parallel_state import _GROUP",
        "from vllm.v1.request import Request",
        "from workers.vllm_internals import RequestStatus",
        "import vllm\nvllm.v1.request.Request",
        "def f(optimizer): optimizer._copy_grads()",
        "class Mine(Theirs):\n def f(self): return self._buffers",
        "getattr(module, '_hooks', None)",
        "import torch.distributed as dist\ndist.barrier = print",
        "from megatron.core import parallel_state\nsetattr(parallel_state, name, None)",
        "from unittest.mock import patch",
        "from unittest import mock",
    ],
)
def test_a_planted_use_is_found(planted):
    assert private_uses(planted)


def test_public_names_and_our_own_private_ones_pass():
    source = "import os, torch\nfrom vllm import LLM\nclass A:\n def _f(self, other): self._x = other._x\n"
    assert private_uses(source + "A()._f(torch.__version__); os._exit(torch.ones(1).add_(1))") == set()
