"""Attention and linear attention over trees, and the choice of a GPU's kernel."""

import ast
import sys
from importlib.metadata import distribution
from types import SimpleNamespace
from unittest.mock import Mock, patch

import numpy as np
import pytest
import torch

from models.kernels import blockwise, choice, flash
from models.kernels.sdpa import CpuAttention
from models.kernels.varlen import Lengths
from models.parallel import tree_attention
from models.parallel.segments import Segments
from models.parallel.tree_attention import attend_to_ancestors
from tests import dense, oracle
from tests.ranks import on_ranks
from tests.tiny import FAMILIES, MOE, VOCAB
from workers.batch import Batch


@pytest.mark.parametrize("kernel", [CpuAttention, blockwise.Blockwise])
@pytest.mark.parametrize("window", [None, 1, 7])
@pytest.mark.parametrize(("heads", "widths"), [((6, 2), (8, 8)), ((2, 2), (12, 5)), ((2, 1), (4, 6))])
def test_trees_give_the_outputs_and_gradients_of_a_dense_mask(kernel, window, heads, widths, monkeypatch):
    monkeypatch.setattr(tree_attention, "attention_kernel", lambda *_: kernel)
    monkeypatch.setattr(blockwise, "BLOCK", 4)
    chain = Segments([9] * 12, [-1, *range(4, 100, 9)])  # it takes several calls of the kernel
    for segments in chain, Segments([3, 17, 1], [-1] * 3), *map(dense.random_forest, range(6)):
        ours, expected = (
            dense.output_and_gradients(attend, segments, heads, widths, window, torch.float32, scale=0.7)
            for attend in (attend_to_ancestors, dense.attention)
        )
        torch.testing.assert_close(ours, expected, atol=2e-5, rtol=0)


def test_a_prompts_gradient_is_added_in_float32():
    """With scores of 0, each response gives each of 255 prompt tokens the weight 1 / 256."""
    segments = Segments([255] + [1] * 2000, [-1] + [254] * 2000)
    zeros = torch.zeros(segments.rows, 1, 8, dtype=torch.bfloat16)
    value = zeros.clone().requires_grad_()
    attend_to_ancestors((zeros, zeros, value), segments, None, None)[255:].sum().backward()
    assert value.grad[:255].unique().tolist() == [2000 / 256]


@pytest.fixture
def chosen(monkeypatch):
    def choose(capability, key, value, window=None, dtype=torch.bfloat16):
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: capability)
        return choice.attention_kernel.__wrapped__(True, dtype, key, value, window)

    for name in [name for name in sys.modules if name.partition(".")[0] == "flash_attn"]:
        monkeypatch.delitem(sys.modules, name)
    yield choose
    for name in "flash_attn", "flash_attn.flash_attn_interface":
        sys.modules.pop(name, None)


def test_each_card_gets_the_fastest_kernel_that_takes_the_heads(chosen):
    a100, l40s, h100, b200, rtx5090 = (8, 0), (8, 9), (9, 0), (10, 0), (12, 0)
    fourth = [
        (h100, 64, 64),
        (h100, 256, 256, 512),
        (b200, 128, 128, 512),
        (b200, 192, 128),
        (b200, 256, 256),
    ]
    second = [(a100, 128, 128), (l40s, 64, 64), (rtx5090, 64, 64), (b200, 256, 256, 512), (h100, 80, 80)]
    assert {chosen(*case) for case in fourth} == {flash.FlashAttention4}
    assert all(issubclass(chosen(*case), flash.FlashAttention2) for case in second)
    assert chosen(h100, 288, 288) is chosen(h100, 64, 64, dtype=torch.float32) is blockwise.Blockwise


@pytest.mark.parametrize(
    ("interface", "expected"),
    [
        (None, flash.FlashAttention2),  # version 4 has only the folder `cute`
        ("raise ImportError('undefined symbol: _ZN3c104cuda')", flash.FlashAttention2),
        ("_wrapped_flash_attn_varlen_backward = print", flash.PackagedFlashAttention2),
    ],
)
def test_a_flash_attn_package_is_used_only_if_it_loads(
    interface, expected, chosen, tmp_path, monkeypatch, capsys
):
    (tmp_path / "flash_attn" / "cute").mkdir(parents=True)
    (tmp_path / "flash_attn" / "__init__.py").touch()
    if interface:
        (tmp_path / "flash_attn" / "flash_attn_interface.py").write_text(interface)
    monkeypatch.syspath_prepend(tmp_path)
    assert chosen((8, 0), 128, 128) is expected
    assert expected.name in capsys.readouterr().out


def test_flash_attention_4_is_called_as_its_source_declares():
    """Importing it needs CUDA's driver. `python -m tests.compile_kernels` goes on to compile it."""
    file = distribution("vllm").locate_file("vllm/vllm_flash_attn/cute/interface.py")
    declared = {
        node.name: node for node in ast.parse(file.read_text()).body if isinstance(node, ast.FunctionDef)
    }
    given = {}

    def recorder(name):
        def record(*arguments, **options):
            names = [each.arg for each in declared[name].args.args]
            assert options.keys() <= set(names[len(arguments) :])
            given[name] = dict(zip(names, arguments, strict=False)) | options
            return "out", "lse", None, None

        return record

    module = SimpleNamespace(**{name: recorder(name) for name in ("_flash_attn_fwd", "_flash_attn_bwd")})
    queries, keys = Lengths((600, 2), "cu_seqlens_q"), Lengths((600, 900), "cu_seqlens_k")
    kernel, arguments = flash.FlashAttention4(0.5, 8), (("q", "k", "v"), queries, keys)
    with patch.dict(sys.modules, {"vllm.vllm_flash_attn.cute.interface": module}):
        kernel.backward(*arguments, *kernel.forward(*arguments), "dout")
    shared = {name: name for name in ("q", "k", "v", "cu_seqlens_q", "cu_seqlens_k")}
    shared |= {"max_seqlen_q": 600, "max_seqlen_k": 900, "softmax_scale": 0.5}
    shared |= {"causal": True, "window_size_left": 7}
    assert given["_flash_attn_fwd"] == shared | {"return_lse": True}
    assert given["_flash_attn_bwd"] == shared | {name: name for name in ("out", "dout", "lse")}


def trees_and_their_paths():
    """Two random trees behind one prompt, and the path to each of their tokens as a sequence of its own."""
    draw, prompt, responses, afters, contexts = np.random.default_rng(0), [7, 8, 9, 10, 11], [], [], []
    for seed in range(2):
        forest = dense.random_forest(seed, count=5, longest=6)
        follows = [path[-2] if len(path) > 1 else -1 for path in dense.paths(forest)]
        after = [len(prompt) + row if row >= 0 else draw.integers(len(prompt)) for row in follows]
        ids = prompt + draw.integers(VOCAB, size=len(after)).tolist()
        whole = dense.paths(Segments([len(prompt)] + [1] * len(after), [-1, *after]))
        contexts += [[ids[row] for row in path[:-1]] for path in whole[len(prompt) :]]
        responses.append(ids[len(prompt) :])
        afters += after
    weights = torch.from_numpy(draw.normal(size=(2, len(afters)))).float() / 10
    columns = {"first": weights[0], "second": weights[1]}
    trees = Batch.of([prompt], responses, [0, 0]).with_per_token(after=torch.tensor(afters), **columns)
    apart = Batch.of(contexts, [[token] for own in responses for token in own], range(len(contexts)))
    return trees, apart.with_per_token(**columns)


def through_the_model(role, batch):
    """The outputs, this rank's gradients, and how many rows the recurrence was given."""
    from models.kernels import recurrence
    from models.llama.recurrent import RecurrentLayer
    from models.parallel.packing import pack
    from models.parallel.shards import pieces_of
    from models.parallel.stage import parallel_config
    from models.registry import stage_class

    model = stage_class(role.config)(
        role.config, parallel_config(role.config, torch.float32, False), role.head
    )
    model.load(role.folder)
    responses, afters = batch.split(batch.response_ids), batch.split(batch["after"])
    packed = pack(batch.prompts(), responses, batch.group.tolist(), afters=afters).to(model.output.device)
    recurrence.CHUNK = 4
    (layer,) = (each for each in model.modules() if isinstance(each, RecurrentLayer))
    rule = Mock(wraps=layer.kernel_for(model.output))
    layer.kernel_for = lambda _: rule
    outputs = model(packed)
    oracle.weighted_sum(outputs, batch)[0].backward()
    gradients = [(p.name, p.index, p.in_parameter(x.grad)) for x in model.parameters() for p in pieces_of(x)]
    rows = sum(len(call.args[0].key) for call in rule.call_args_list)
    return {name: each.detach() for name, each in outputs.items()}, gradients, rows


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "cp"),
    [
        *(("qwen3_5_text", 1), ("qwen3_5_text", 2), ("kimi_linear", 2), ("nemotron_h", 2)),
        *(pytest.param(x, 1, marks=pytest.mark.sweep) for x in ("kimi_linear", "nemotron_h", "qwen3_next")),
    ],
)
def test_linear_attention_runs_each_token_of_a_tree_once_and_equals_transformers(family, cp, tiny):
    role, (trees, apart) = oracle.role_of(tiny(**(FAMILIES | MOE)[family])), trees_and_their_paths()
    model, ranks = (
        oracle.load(role.folder),
        on_ranks(cp, {"cp": cp}, through_the_model, role, trees, check_devices=True),
    )
    expected = oracle.outputs(model, apart)
    gradients = oracle.gradients(model, oracle.weighted_sum(expected, apart)[0])
    found = {name: torch.zeros_like(each) for name, each in gradients.items()}
    tokens = len(trees.prompt_ids) + len(trees.response_ids)
    for outputs, pieces, rows in ranks:
        oracle.assert_close(outputs, expected)
        assert rows == tokens + -tokens % cp
        for name, index, gradient in pieces:
            found[name][index] += gradient
    oracle.assert_close(found, gradients)
